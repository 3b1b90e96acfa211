"""What frozen weights cost, what MFU counts, which targets are taken, and what dropout drops."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.checkpoint.jobs import one_rank
from tests.parallel.layouts import PARTS
from tests.tiny import tiny_config
from titan.batch import Batch
from titan.models.dropout import SeededDropout, seeds_of_layer, with_dropout_seeds
from titan.spec.check import check_job
from titan.spec.errors import ConfigError
from titan.spec.load import load_config
from titan.spec.lora import resolve_lora
from titan.spec.model import flavor_shape, model_shape
from titan.torch_private import TorchDispatchMode
from titan.train.build import build_trainer

LORA = PARTS["lora"]


@pytest.fixture
def world():
    with one_rank() as world:
        yield world


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"training.loss_chunks": 3},
        {"training.loss_chunks": 3, "training.seq_len": 4, "model.tie_embeddings": True},
        {"lora.targets": "down_proj"},
        {"lora.targets": "o_proj,up_proj,gate_proj"},
        PARTS["moe"],
        PARTS["deepseek"] | LORA,
    ],
)
def test_a_step_computes_the_flops_that_mfu_counts_and_no_more(world, settings):
    config = tiny_config(LORA, {"training.attention_backend": "math", "training.matmul_backend": "blas"}, settings)
    trainer = build_trainer(config, world)
    with trainer.loader, FlopCounterMode(display=False) as counter:
        trainer.backward(next(trainer.loader))
    by_operator = {str(name): flops for name, flops in counter.get_flop_counts()["Global"].items()}
    in_attention = by_operator.pop("aten.bmm")
    tokens, fixed = trainer.layout.tokens_per_step, trainer.counts.flops_per_token(0)
    assert sum(by_operator.values()) == tokens * fixed
    assert in_attention == tokens * (trainer.counts.flops_per_token(config.training.seq_len) - fixed)


def test_full_activation_checkpointing_does_not_repeat_a_blocks_last_frozen_matmul(world):
    def flops(mode):
        trainer = build_trainer(tiny_config(LORA, PARTS["blas"], {"activation_checkpoint.mode": mode}), world)
        with trainer.loader, FlopCounterMode(display=False) as counter:
            trainer.backward(next(trainer.loader))
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm] / trainer.layout.tokens_per_step

    frozen, adapters = 64 * (64 + 32 + 32 + 64 + 128 + 128), 3 * (4 * 64 + 192 + 3 * 192)
    assert flops("full") - flops("none") == 2 * 2 * (frozen + adapters)


class Shapes(TorchDispatchMode):
    """Collects the shape of every new tensor."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.seen.add(tuple(sorted(result.shape)))
        return result


@pytest.mark.parametrize(
    "settings", [PARTS["bfloat16"], PARTS["bfloat16"] | PARTS["gptoss"], {"training.matmul_backend": "onednn"}]
)
def test_frozen_weights_are_held_once_in_the_compute_type_and_get_no_gradient(world, settings):
    trainer = build_trainer(tiny_config(LORA, {"training.seq_len": 22, "training.loss_chunks": 2}, settings), world)
    with trainer.loader, Shapes() as shapes:
        trainer.backward(next(trainer.loader))
    factors = [shard for shard in trainer.model.shards if "lora_" in shard.name]
    frozen = [shard for shard in trainer.model.shards if "lora_" not in shard.name]
    assert {shard.weight.dtype for shard in factors} == {torch.float32} and all(s.grad is not None for s in factors)
    assert {(shard.weight.dtype, shard.parameter.grad) for shard in frozen} == {(trainer.dtype, None)}
    assert trainer.optimizer.moments.keys() == {shard.name for shard in factors}
    assert {type(shard.parameter) for shard in frozen} == {torch.nn.Parameter}, "FSDP would keep a second copy"
    # A CPU has no kernel for the router's float32 product of bfloat16 operands, so it casts that small weight.
    matrices = {tuple(sorted(s.shape)) for s in frozen if len(s.shape) == 2 and "router" not in s.name}
    assert not shapes.seen & matrices


@pytest.mark.parametrize(
    ("model", "targets", "parameters"),
    [  # counted by PEFT 0.22 on transformers' configs, for rank 16
        (("llama3", "8B"), "", 41_943_040),
        (("llama3", "8B"), "q_proj,v_proj", 6_815_744),
        (("llama3", "70B"), "all-linear", 207_093_760),
    ],
)
def test_published_models_have_pefts_parameter_counts(model, targets, parameters):
    config = load_config(
        None, {"model.name": model[0], "model.flavor": model[1], "lora.rank": 16, "lora.targets": targets}
    )
    shape = flavor_shape(config.model)
    assert resolve_lora(config.lora, shape).parameters(shape) == parameters


def test_targets_match_the_ends_of_pefts_names():
    def targets(*settings):
        config = tiny_config(*settings, LORA)
        return resolve_lora(config.lora, model_shape(config.model)).targets

    assert targets({"lora.targets": "v_proj, self_attn.q_proj"}) == ("self_attn.q_proj", "self_attn.v_proj")
    assert not any(".experts." in name for name in targets(PARTS["deepseek"]))
    everywhere = ("mlp.down_proj", "mlp.shared_experts.down_proj", "mlp.experts.down_proj")
    assert targets(PARTS["deepseek"], {"lora.targets": "down_proj"}) == everywhere
    assert targets(PARTS["deepseek"], {"lora.targets": "experts.down_proj"}) == everywhere[2:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.targets": "q_proj,wv"}, "'wv', which matches no linear layer .* choose from q_proj, k_proj"),
        ({"lora.targets": "proj"}, "'proj', which matches no linear layer"),
        ({"lora.targets": ".*_proj"}, "reads no regular expressions"),
        ({"lora.targets": "lm_head"}, "'lm_head', which names the output layer"),
        ({"lora.targets": "layers.0.self_attn.q_proj"}, "names a single layer"),
        (PARTS["moe"] | {"lora.targets": "gate"}, "'gate', which names the MoE router"),
        (PARTS["moe"] | {"lora.targets": "up_proj"}, "name either both gate_proj and up_proj"),
        (PARTS["moe"] | {"lora.targets": "up_proj,gate_proj,gate_up_proj"}, "name either both gate_proj and up_proj"),
        (PARTS["moe"] | PARTS["routed"] | PARTS["dropout"], "experts.gate_up_proj, .* cannot have lora.dropout=0.2"),
        (PARTS["moe"] | PARTS["routed"] | {"job.device": "cuda"}, "lora.rank=3 .* multiple of 8"),
        (PARTS["deepseek"] | {"lora.targets": "k_proj"}, "'k_proj', which matches no .* kv_b_proj"),
        (PARTS["deepseek"], "model.moe_bias_update_rate=0.01 would change"),
        (PARTS["float8"], "does not work with model.converters=float8"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        check_job(tiny_config(LORA, settings), 1)


def test_settings_without_a_rank_are_not_taken_for_full_training():
    with pytest.raises(ConfigError, match=r"lora\.targets needs lora\.rank"):
        check_job(tiny_config({"lora.targets": "q_proj"}), 1)
    assert check_job(tiny_config({"lora.targets": "q_proj", "lora.rank": 0}), 1)
    with pytest.raises(ConfigError, match=r"did you mean lora\.rank"):
        tiny_config({"lora.r": 8})


def test_another_kind_of_model_is_refused():
    with pytest.raises(ConfigError, match="is for titan's decoders, not for this word_lstm model"):
        check_job(load_config("word_lstm", {"lora.rank": 2}), 1)


@pytest.mark.parametrize("probability", [0.05, 0.5])
def test_dropout_keeps_the_mean_and_no_two_masks_are_related(probability):
    def dropped(seed=0, step=1, layer=0, name="q"):
        batch = with_dropout_seeds(Batch(*torch.zeros(2, 4, 128)), seed, step, first_row=0)
        return SeededDropout(probability, name)(torch.ones(512, 256), seeds_of_layer(batch.dropout_seeds, layer))

    first = dropped()
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    sigma = first.numel() ** -0.5
    assert abs(first.mean() - 1) < 4 * sigma * first.std()
    others = [dropped(seed=1), dropped(step=2), dropped(layer=1), dropped(name="k"), first.roll(1, 0), first.roll(1, 1)]
    correlations = torch.stack([first, *others]).flatten(1).corrcoef()[0, 1:]
    assert correlations.abs().max() < 4 * sigma
    for dim in (0, 1):  # no token and no channel is dropped more often than chance allows
        assert float(first.mean(dim).std() * first.shape[dim] ** 0.5 / first.std()) == pytest.approx(1, abs=0.2)
