import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.ranks import run_ranks
from titan.bench.sweep import load_sweep
from titan.micro.optimizer import Stepper, measure_optimizer, random_parameters, time_optimizer
from titan.micro.run import new_record, record_launch
from titan.micro.steps import Skip
from titan.runtime.world import join_world
from titan.spec.errors import TitanError
from titan.spec.micro import MicroCompile, Variant, load_micro
from titan.spec.record import read_record
from titan.torch_private.patches import plain_local

pytestmark = pytest.mark.slow

# 33 rows split unevenly over two ranks.
TINY = {
    "model": {"dim": 8, "n_layers": 1, "n_heads": 2, "n_kv_heads": 1, "ffn_dim": 12, "vocab_size": 33},
    "timing.seconds": 0.01,
}
PARAMETERS = 2 * 33 * 8 + 2 * 8 * 8 + 2 * 4 * 8 + 3 * 12 * 8 + 3 * 8


def config_of(name="AdamW", flags="", **more):
    return load_micro("optimizer", None, TINY | {"optimizer": {"name": name, "flags": flags}} | more, 1)


def shipped_variants():
    configs = [case.job.check() for case in load_sweep("optimizers", {}, {})[1]]
    return [(one.optimizer.name, ", ".join(one.optimizer.flags)) for one in configs if not one.compile.enable]


VARIANTS = shipped_variants()


def watch_steps(world, variants):
    """For each variant, its summary and whether each call of step() moved every tensor; or why it was skipped."""
    before, moved, found = [], [], {}

    def weights(optimizer):
        return [plain_local(p).clone() for p in optimizer.param_groups[0]["params"]]

    def judge(optimizer, *_):
        if len(before) > 1:  # not the probe for support
            pairs = zip(before, weights(optimizer), strict=True)
            moved.append(all(new.isfinite().all() and (new != old).float().mean() > 0.9 for old, new in pairs))

    hooks = (
        register_optimizer_step_pre_hook(lambda optimizer, *_: before.__setitem__(slice(None), weights(optimizer))),
        register_optimizer_step_post_hook(judge),
    )
    for variant in variants:
        moved.clear()
        try:
            found[variant] = time_optimizer(config_of(*variant), world).summary, list(moved)
        except Skip as skip:
            found[variant] = str(skip)
    for hook in hooks:
        hook.remove()
    return found


@pytest.fixture
def alone():
    world = join_world("cpu", 60)
    yield world
    world.close()


@pytest.fixture(scope="module", params=[1, 2], ids=["plain", "sharded"])
def watched(request):
    # DTensor's dispatch is slow, so two ranks take only some.
    variants = [one for one in VARIANTS if request.param == 1 or one[0] in ("AdamW", "Muon") or one[1] == ""]
    return run_ranks(watch_steps, request.param, variants)


def test_the_sweep_has_torchbenchs_dense_variants_and_muon():
    assert len(set(VARIANTS)) == 69 + 1


def test_each_timed_step_changes_every_parameter(watched):
    for found in watched:
        for (name, flags), outcome in found.items():
            if "capturable" in flags:
                assert f"no capturable {name} on cpu" in outcome
                continue
            if name == "Rprop" and len(watched) > 1:
                assert "cannot run it on sharded parameters" in outcome
                continue
            assert not isinstance(outcome, str), (name, flags, outcome)
            summary, moved = outcome
            optimizers = 2 if name == "Muon" else 1
            assert moved == [True] * optimizers * (3 + summary["steps"]), (name, flags)


@pytest.mark.parametrize(
    ("variant", "copies", "counters"),
    [(("AdamW", "fused"), 2, 12), (("AdamW", "amsgrad, maximize"), 3, 12), (("SGD", ""), 0, 0)],
)
def test_state_and_bandwidth_are_those_of_the_rank_with_the_most_state(watched, variant, copies, counters):
    summary = watched[-1][variant][0]
    held = PARAMETERS if len(watched) == 1 else PARAMETERS // 2 + 8  # half a row more of each vocabulary matrix
    assert (summary["parameters"], summary["state_bytes"]) == (PARAMETERS, 4 * (copies * held + counters))
    moved = 4 * (3 * held + 2 * (copies * held + counters))
    assert summary["bytes_per_s"] == pytest.approx(moved * summary["steps"] / summary["seconds"])


def test_a_step_that_overwrites_its_gradients_is_timed_on_fresh_ones(alone):
    result = time_optimizer(config_of("SGD", "foreach, momentum=0.9, nesterov", **{"timing.seconds": 0.1}), alone)
    assert result.applied["redraws_gradients"] and {window["steps"] for window in result.windows} == {1}

    variant = Variant(name="SGD", flags="foreach, momentum=0.9, nesterov")
    stepper = Stepper(random_parameters({"w": torch.Size([4, 4])}, alone, variant), variant, MicroCompile())
    for _ in range(300):
        stepper.step()
    with pytest.raises(TitanError, match="left w infinite or NaN"):
        stepper.after_window()


def test_a_step_that_does_nothing_is_a_recorded_failure(alone, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: None)
    config = config_of("SGD", **{"job.dump_folder": str(tmp_path)})
    with pytest.raises(TitanError, match="unchanged"):
        record_launch(config, new_record(config, [], alone), alone, lambda world: measure_optimizer(config, world))
    record = read_record(next(tmp_path.rglob("run.json")))
    assert (record.status, record.summary) == ("failed", {})


@pytest.mark.parametrize(
    ("preset", "layer"),
    [("word_lstm", torch.nn.LSTM(200, 200)), ("word_transformer", torch.nn.TransformerEncoderLayer(200, 2, 200))],
)
def test_the_optimizer_benchmark_takes_the_shapes_of_the_word_models(alone, preset, layer):
    settings = {"model.vocab_size": 50, "model.n_layers": 1, "optimizer.name": "Muon", "timing.seconds": 0.01}
    config = load_micro("optimizer", preset, settings, 1)
    assert config.case_name("cpu", 1) == f"{preset} (n_layers=1; vocab_size=50), Muon, cpu, default"
    summary = time_optimizer(config, alone).summary
    assert summary["parameters"] == 2 * 50 * 200 + sum(p.numel() for p in layer.parameters())


@pytest.mark.parametrize(("name", "of_experts"), [("AdamW", 2), ("Muon", 8 * 3)])
def test_experts_are_stacked_as_in_the_trainer_and_muon_takes_each_matrix(alone, name, of_experts):
    config = config_of(name, **{"model.name": "mixtral"})
    summary = time_optimizer(config, alone).summary
    assert (summary["parameters"], summary["tensors"]) == (PARAMETERS + 7 * 3 * 12 * 8 + 8 * 8, 10 + of_experts)


def test_an_option_that_the_optimizer_lacks_is_a_skip(alone):
    with pytest.raises(Skip, match=r"Rprop of torch .* has no amsgrad option"):
        time_optimizer(config_of("Rprop", "amsgrad"), alone)


def test_a_compiled_step_runs_the_compilers_graph(alone):
    calls = []

    @torch._dynamo.register_backend(name="counting")
    def counting(graph, _inputs):
        return lambda *args: (calls.append(1), graph(*args))[1]

    result = time_optimizer(config_of("SGD", "foreach", compile={"enable": True, "backend": "counting"}), alone)
    assert len(calls) == 3 + result.summary["steps"]
    with pytest.raises(Skip, match="compiles no part"):
        time_optimizer(config_of("Adam", "fused", compile={"enable": True, "backend": "counting"}), alone)


@pytest.mark.gpu
def test_every_variant_that_the_device_supports_can_step(device):
    torch._dynamo.reset()  # a launch is a fresh process, with nothing left from other optimizers
    on_gpu, world = device == "cuda", join_world(device, 60)
    # A CPU's own matrix is tested above.
    variants = VARIANTS if on_gpu else [("AdamW", "fused"), ("SGD", "foreach")]
    try:
        for variant, found in watch_steps(world, variants).items():
            assert not isinstance(found, str), f"{variant} was skipped: {found}"
            assert found[1] and all(found[1]), variant
        compiling = {"enable": True, "backend": "inductor" if on_gpu else "aot_eager"}
        compiled = measure_optimizer(config_of("AdamW", "foreach", compile=compiling), world)
        assert 0 < compiled.summary["ceiling_share"] < 1
    finally:
        world.close()
