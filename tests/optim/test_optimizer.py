import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.checkpoint.jobs import one_rank
from tests.tiny import tiny_config
from titan.optim.optimizer import ShardOptimizer
from titan.optim.schedule import lr_factor
from titan.spec import config
from titan.spec.errors import ConfigError
from titan.train.build import build_trainer
from titan.verify.trace import Whole

ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def factors(steps, **settings):
    return [lr_factor(step, steps, config.LrScheduler(**settings)) for step in range(1, steps + 1)]


def test_the_schedule_has_no_off_by_one():
    assert factors(10, warmup_steps=2) == [0.5, 1, 1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125]
    assert factors(4, warmup_steps=0) == [1, 0.75, 0.5, 0.25]
    assert factors(3, warmup_steps=0, decay_ratio=0) == [1, 1, 1]
    assert factors(2, warmup_steps=0, total_steps=4) == [1, 0.75]
    assert factors(5, warmup_steps=1, decay_ratio=0.4, decay_type="cosine", min_lr_factor=0.2) == pytest.approx(
        [1, 1, 1, 1, 0.6]
    )
    assert factors(4, warmup_steps=0, decay_type="sqrt")[:2] == [1, 0.5]


@given(
    st.integers(1, 50), st.integers(0, 60), st.none() | st.floats(0, 1), st.sampled_from(["linear", "sqrt", "cosine"])
)
def test_every_schedule_rises_to_its_peak_then_falls_and_is_never_zero(steps, warmup, ratio, kind):
    curve = factors(steps, warmup_steps=warmup, decay_ratio=ratio, decay_type=kind)
    peak = curve.index(1)
    assert min(curve) > 0
    assert curve[:peak] == sorted(curve[:peak]) and curve[peak:] == sorted(curve[peak:], reverse=True)


def changes(make_reference, shape=(48, 32), dtype=torch.float32, **settings):
    """How five steps move a weight: under our optimizer, with a gradient that it must halve, and under the reference."""
    torch.manual_seed(0)
    start = torch.randn(shape).to(dtype)
    weight, twin = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    ours, reference = (
        ShardOptimizer([Whole("layers.0.w", weight)], config.Optimizer(**settings)),
        make_reference([twin]),
    )
    for step in range(1, 6):
        twin.grad = torch.randn(shape).to(dtype)
        weight.grad = 2 * twin.grad
        ours.step(step, 0.01, torch.tensor(2.0))
        reference.step()
    return weight.detach() - start, twin.detach() - start, ours.moments["layers.0.w"]


@pytest.mark.parametrize("implementation", ["fused", "foreach", "for-loop"])
@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_adam_matches_torch(name, implementation):
    ours, theirs, _ = changes(lambda p: getattr(torch.optim, name)(p, **ADAM), name=name, implementation=implementation)
    assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_bfloat16_states_take_half_the_memory_and_lose_only_their_rounding():
    ours, theirs, moments = changes(lambda p: torch.optim.AdamW(p, **ADAM), state_dtype="bfloat16")
    assert {moment.dtype for moment in moments.values()} == {torch.bfloat16}
    assert (ours - theirs).norm() < 2**-8 * theirs.norm()


@pytest.mark.parametrize(
    ("implementation", "flags"),
    [("fused", {"fused": True}), ("foreach", {"foreach": True}), ("for-loop", {"foreach": False})],
)
def test_bfloat16_weights_move_bit_for_bit_as_under_torchs_adamw(implementation, flags):
    settings = {"implementation": implementation, "state_dtype": "bfloat16"}
    ours, theirs, _ = changes(lambda p: torch.optim.AdamW(p, **ADAM, **flags), dtype=torch.bfloat16, **settings)
    assert torch.equal(ours, theirs) and ours.norm() > 0.5


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_a_bfloat16_weight_with_float32_moments_is_the_float32_update_rounded_once(name):
    start, grad = torch.randn(2, 48, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights = [nn.Parameter(start.clone()), nn.Parameter(start.float())]
    for weight in weights:
        weight.grad = grad.to(weight.dtype, copy=True)
        ShardOptimizer([Whole("layers.0.w", weight)], config.Optimizer(name=name)).step(1, 0.01, torch.tensor(2.0))
    assert torch.equal(weights[0], weights[1].bfloat16()) and torch.equal(weights[0].grad, grad / 2)


@pytest.mark.parametrize("shape", [(48, 32), (32, 48)])
def test_muon_matches_torch_up_to_its_bfloat16_iteration(shape):
    ours, theirs, _ = changes(
        lambda p: torch.optim.Muon(p, lr=0.01, adjust_lr_fn="match_rms_adamw"), shape, name="Muon"
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_named_parameters_are_spared_from_decay_and_muon_has_its_own_rate(name, state_dtype):
    shapes = {"layers.0.wq": (16, 16), "layers.0.w1": (16, 16), "layers.0.norm": (16,), "output": (8, 16)}
    torch.manual_seed(0)
    start = {key: 10 * torch.randn(shape) for key, shape in shapes.items()}  # large, so that decay outweighs the update
    weights, twins = ({key: nn.Parameter(value.clone()) for key, value in start.items()} for _ in range(2))
    settings = config.Optimizer(name=name, no_decay=["norm", "layers.*.w1"], state_dtype=state_dtype)
    ours = ShardOptimizer([Whole(key, weight) for key, weight in weights.items()], settings)
    references = []
    for key, twin in twins.items():
        decay = {"weight_decay": 0.1 if key in ("layers.0.wq", "output") else 0}
        if name == "Muon" and key in ("layers.0.wq", "layers.0.w1"):
            references.append(torch.optim.Muon([twin], lr=0.05, adjust_lr_fn="match_rms_adamw", **decay))
        else:
            references.append(torch.optim.AdamW([twin], **ADAM | decay))
    for step in range(1, 4):
        for key, shape in shapes.items():
            twins[key].grad = torch.randn(shape)
            weights[key].grad = twins[key].grad.clone()
        ours.step(step, 0.01, torch.tensor(1.0), muon_lr=0.05)
        for reference in references:
            reference.step()
    for key in shapes:  # as in the test above, torch's Muon iterates in bfloat16
        assert (weights[key] - twins[key]).norm() < 0.03 * (twins[key] - start[key]).norm(), key


def test_the_trainer_moves_muons_matrices_at_their_own_rate_and_refuses_an_idle_pattern():
    def moved(settings):
        trainer = build_trainer(tiny_config({"optimizer.name": "Muon"}, settings), world)
        before = {shard.name: shard.weight.clone() for shard in trainer.model.shards}
        with trainer.loader:
            trainer.train_step(next(trainer.loader))
        return {shard.name: shard.weight - before[shard.name] for shard in trainer.model.shards}

    with one_rank() as world:
        shared, own = moved({"optimizer.lr": 0.01}), moved({"optimizer.lr": 0.01, "optimizer.muon_lr": 0.03})
        with pytest.raises(ConfigError, match=r"'bias', which matches no parameter.*layers\.\*\.attention_norm"):
            moved({"optimizer.no_decay": "norm,bias"})
    for name, change in shared.items():
        assert_close(own[name], change * (3 if name.startswith("layers.") and change.ndim == 2 else 1))
