"""TRL's preprocessing of a file of conversations: reading, tokenizing with assistant masks, and packing.

    trl_prepare.py FILE TOKENIZER TEMPLATE SEQ_LEN PROCESSES

It keeps no cache, and prints the numbers of rows and of trained tokens as JSON.
"""

import json
import sys
import tempfile

import datasets
import pyarrow.compute as pc
import transformers
import trl
from trl_trainer import load_tokenizer


def main(path: str, tokenizer_path: str, template: str, seq_len: str, processes: str) -> None:
    datasets.disable_progress_bars()
    tokenizer = load_tokenizer(tokenizer_path, template)
    # SFTTrainer prepares its data as it is built, and for that it needs some model.
    least = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    with tempfile.TemporaryDirectory() as scratch:
        settings = trl.SFTConfig(
            output_dir=scratch,
            use_cpu=True,
            bf16=False,
            report_to="none",
            assistant_only_loss=True,
            packing=True,
            max_length=int(seq_len),
            dataset_num_proc=int(processes) if int(processes) > 1 else None,  # at 1 it would start one more
        )
        data = datasets.Dataset.from_json(path, cache_dir=scratch)
        model = transformers.LlamaForCausalLM(least)
        rows = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer).train_dataset
        trained = pc.sum(pc.greater_equal(pc.list_flatten(rows.data["labels"]), 0)).as_py()
        print(json.dumps({"trl": trl.__version__, "rows": len(rows), "trained_tokens": trained}))


if __name__ == "__main__":
    main(*sys.argv[1:])
