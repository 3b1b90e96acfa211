"""TRL's SFTTrainer for a job of versus.py, in float32 on a CPU, with the loss on the assistant's turns."""

import math
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from torch import Tensor


class PlainLossTrainer(trl.SFTTrainer):
    """Uses the model's own loss. TRL has no setting that turns its chunked loss off, and says to override this."""

    def compute_loss(
        self, model: torch.nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **counts: Any
    ) -> Tensor:
        return model(**inputs, **counts).loss


class TrainedLogitsTrainer(PlainLossTrainer):
    """Computes only the logits that the loss reads, as titan does, and as TRL's chunked loss does on a GPU."""

    def compute_loss(
        self, model: torch.nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **counts: Any
    ) -> Tensor:
        targets = inputs["labels"][:, 1:]
        kept = (targets >= 0).any(0).nonzero().flatten()
        return super().compute_loss(
            model, inputs | {"logits_to_keep": kept, "shift_labels": targets[:, kept]}, **counts
        )


TRAINERS = {"chunked": trl.SFTTrainer, "plain": PlainLossTrainer, "trained logits": TrainedLogitsTrainer}


def load_tokenizer(name: str, template: str) -> transformers.PreTrainedTokenizerBase:
    """Loads tokenizer.json unchanged, as titan does. AutoTokenizer would drop SmolLM2's rule for digits."""
    tokenizer = transformers.TokenizersBackend.from_pretrained(name)
    tokenizer.chat_template = Path(template).read_text()
    return tokenizer


def build_trainer(job: Any) -> trl.SFTTrainer:
    shape, layout = job.shape, job.layout
    tokenizer = load_tokenizer(job.tokenizer, job.chat_template)
    data = datasets.Dataset.from_json(job.conversations, cache_dir=str(Path(job.folder, "datasets")))
    lengths = [len(ids) for ids in tokenizer.apply_chat_template(list(data["messages"]), return_dict=False)]
    if max(lengths) > layout.seq_len:
        raise SystemExit(f"TRL would cut a conversation of {max(lengths)} tokens; raise training.seq_len to that")
    if job.packing:
        batch, accumulation = layout.local_batch_size, job.accumulation
    else:  # no fewer tokens a step than titan has, so that the optimizer's share of the time is no larger
        batch, accumulation = 1, math.ceil(layout.global_batch_size * layout.seq_len * len(lengths) / sum(lengths))
    config = transformers.LlamaConfig(
        hidden_size=shape.dim,
        num_hidden_layers=shape.n_layers,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.n_kv_heads,
        intermediate_size=shape.ffn_dim,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=shape.tie_embeddings,
        use_cache=False,
        attn_implementation="sdpa",
    )
    settings = trl.SFTConfig(
        output_dir=job.folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=job.recompute,
        torch_compile=job.compile == "model",
        assistant_only_loss=True,
        packing=job.packing,
        max_length=layout.seq_len,
        pad_to_multiple_of=layout.seq_len if job.packing and job.compile else None,  # one shape to compile for
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        max_steps=job.steps,
        optim="adamw_torch_fused",
        learning_rate=job.lr,
        adam_beta2=0.95,
        weight_decay=0.1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    adapters = _lora_config(job.lora) if job.lora else None
    trainer = TRAINERS[job.loss](model, settings, train_dataset=data, processing_class=tokenizer, peft_config=adapters)
    if job.compile == "layers":
        for layer in model.model.layers:
            layer.compile(fullgraph=True)
    return trainer


def _lora_config(lora: Any) -> peft.LoraConfig:
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets,
    )


def conversations_in(batch: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Returns the ids and labels of each conversation in a batch, without the padding."""
    if "attention_mask" in batch:
        sizes = [[kept, len(row) - kept] for row in batch["attention_mask"] for kept in [int(row.sum())]]
    else:
        starts = [(row == 0).nonzero().flatten() for row in batch["position_ids"]]
        sizes = [one.diff(append=torch.tensor([batch["input_ids"].shape[1]])).tolist() for one in starts]
    return [
        (ids, labels)
        for all_ids, all_labels, row in zip(batch["input_ids"], batch["labels"], sizes, strict=True)
        for ids, labels in zip(all_ids.split(row), all_labels.split(row), strict=True)
        if (labels >= 0).any()
    ]
