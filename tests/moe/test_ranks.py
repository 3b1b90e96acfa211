"""Faults of expert training that show only across ranks. tests/parallel/layouts.py has the other layouts."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.checkpoint.jobs import curve, train, train_in
from tests.parallel.layouts import PARTS, assert_same_training, case_config, trace_cases
from tests.parallel.watch import Watch
from tests.ranks import run_ranks
from titan.cli.main import main
from titan.models import moe
from titan.parallel import gloo
from titan.spec.load import load_config, with_overrides
from titan.spec.model import flavor_shape
from titan.torch_private import compile_counters
from titan.train.build import build_trainer
from titan.train.requirements import has_zero_bubble
from titan.verify.judge import verify
from titan.verify.trace import trace_trainer

pytestmark = pytest.mark.slow

MOE, EP = PARTS["moe"], PARTS["ep"]
SYNTHETIC = {"training.dataset": "synthetic"}
ROUTER = "layers.0.feed_forward.router.weight"


def trainer_of(world, case, overrides=None):
    return build_trainer(with_overrides(case_config(case, world.size), SYNTHETIC | (overrides or {})), world)


def router_gradients(world):
    """Of the same four sequences and four layers."""
    same = {"training.global_batch_size": 4, "training.steps": 1, "model.n_layers": 4}
    same |= {"parallelism.pipeline_parallel_microbatch_size": 1}
    found = {}
    for name, case, local, more in (
        ("at once", "moe+tp", 4, {}),
        ("accumulated", "moe+tp", 1, {}),
        ("data parallel", "moe", 2, {}),
        ("pipelined", "moe+pp", 4, {}),
        ("no auxiliary loss", "moe", 2, {"model.moe_aux_loss_weight": 0}),
    ):
        trainer = trainer_of(world, case, same | more | {"training.local_batch_size": local})
        found[name] = trace_trainer(trainer).gradients[ROUTER]
    return found


def routers_after_three_steps(world, case):
    trainer = trainer_of(world, case)
    for _ in range(3):
        trainer.train_step(next(trainer.loader))
    return next(shard.gather(shard.weight) for shard in trainer.model.shards if shard.name == ROUTER)


def with_empty_experts(world):
    """A compiled run whose routing changes, until at step 3 every token goes to expert 0 and rank 1 gets nothing."""
    torch._dynamo.reset()
    compile_counters.clear()
    one = {"model.n_active_experts": 1, "model.n_layers": 1, "compile.components": ["model"]}
    trainer = trainer_of(world, "moe+ep+traced+full", one)
    shards = {shard.name: shard for shard in trainer.model.shards}
    loads = [trainer.train_step(next(trainer.loader)).routing[0, 1:].tolist()]
    graphs = compile_counters["stats"]["unique_graphs"]
    loads.append(trainer.train_step(next(trainer.loader)).routing[0, 1:].tolist())
    for name in ("tok_embeddings.weight", "layers.0.ffn_norm.weight"):
        shards[name].weight.fill_(1)
    shards[ROUTER].weight.zero_()[0] = 1 - world.rank
    trainer.backward(next(trainer.loader))
    loads.append(trainer.workload.take_routing(trainer.model.parts)[0, 1:].tolist())
    grads = [shard.gather(shard.grad).view(4, -1) for shard in shards.values() if shard.stacked]
    return loads, torch.cat(grads, 1), (graphs, compile_counters["stats"]["unique_graphs"])


def norm_of_planted_gradients(world):
    trainer = trainer_of(world, "moe+ep")
    trainer.backward(next(trainer.loader))
    shards = trainer.model.shards
    for shard in shards:
        shard.grad.zero_()
    shards[0].grad[0, 0] = 3 * world.rank
    next(shard for shard in shards if shard.stacked).grad[0, 0] = (4, 12)[world.rank]
    return float(trainer.model.grad_norm())


@contextmanager
def counting(owner, name, calls, size=lambda *_: 1):
    original = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **more: (calls.append(size(*args)), original(*args, **more))[1]):
        yield


def traffic_of_a_step(world, case):
    """The step's all-to-alls, grouped matmuls and waits in order; the copies to the host; and the groups in use."""
    trainer, events, copies = trainer_of(world, case, {"model.n_experts": 8, "model.n_layers": 1}), [], []
    batch = next(trainer.loader)
    trainer.train_step(batch)  # compiles
    with (
        Watch() as watch,
        counting(dist, "all_to_all_single", events, lambda _into, sent, *_: tuple(sent.shape)),
        counting(dist.Work, "wait", events, lambda *_: "wait"),
        counting(moe, "grouped_mm", events, lambda *_: "matmul"),
        counting(moe, "grouped_outer", events, lambda *_: "matmul"),
        counting(torch.Tensor, "cpu", copies),
        mock.patch.multiple(gloo, _shift=mock.DEFAULT),  # FSDP's own all-to-alls
    ):
        trainer.train_step(batch)
    return events, len(copies), {group for group, _ in watch.traffic.table()}, watch.readers


def work_of_a_pipeline(world, schedule):
    trainer, events = trainer_of(world, f"moe+fsdp+pp+ep+{schedule}"), []
    trainer.train_step(next(trainer.loader))  # finds the stages' shapes
    with (
        counting(dist, "all_to_all_single", events, lambda *_: "exchange"),
        counting(moe, "grouped_mm", events, lambda *_: "rows"),
        counting(moe, "grouped_outer", events, lambda *_: "weights"),
        mock.patch.multiple(gloo, _shift=mock.DEFAULT),
    ):
        trainer.backward(next(trainer.loader))
    return Counter(events)


def choices_in_each_layout(world):
    same = {"training.steps": 1, "model.n_layers": 4, "training.global_batch_size": 24}
    cases = ("moe+ep+accumulation", "moe+tp+accumulation", "moe+cp", "moe+pp+interleaved+accumulation")
    return [trace_trainer(trainer_of(world, case, same)).choices[0] for case in cases]


def verdicts(world):
    """In bfloat16, where with this seed rounding tips a choice; and with routers that pick the worst experts."""
    mixtral = {"model.name": "mixtral", "model.flavor": "8x7B", "training.local_batch_size": 1, "job.device": "cpu"}
    config = load_config(None, mixtral | EP | PARTS["bfloat16"])
    sound, topk = verify(config, flavor_shape(config.model), world), torch.Tensor.topk

    def wrong_in_the_trainer(scores, count):
        return topk(-scores if len(scores) == 128 else scores, count)  # the reference takes both ranks' tokens

    with mock.patch.object(torch.Tensor, "topk", wrong_in_the_trainer):
        return sound, verify(config, flavor_shape(config.model), world)


def on_two_ranks(world, root):
    watched = {"profiling.enable_profiling": True, "profiling.profile_freq": 9, "metrics.enable_tensorboard": True}
    return {
        "router gradients": router_gradients(world),
        "routers": [routers_after_three_steps(world, case) for case in ("moe+tp", "moe+tp+ep")],
        "empty": with_empty_experts(world),
        "choices": choices_in_each_layout(world),
        "verdicts": verdicts(world),
        "norm": norm_of_planted_gradients(world),
        "traffic": {
            case: traffic_of_a_step(world, f"moe+ep+forced+{case}") for case in ("plain", "op", "full", "full+traced")
        },
        "straight": train_in(world, root / "straight", MOE, EP, watched),
        "first third": train_in(world, root / "moving", MOE, EP, {"training.steps": 3}),
        "other layouts": [train_in(world, root / case, MOE, PARTS[case], ALL_AT_ONCE) for case in ("tp", "cp", "pp")],
    }


ALL_AT_ONCE = {"training.local_batch_size": 4, "training.steps": 2, "model.n_layers": 2, "checkpoint.enable": False}


def on_four_ranks(world, root):
    second = train_in(world, root / "moving", MOE, PARTS["ep4"], {"training.steps": 6})
    work = [work_of_a_pipeline(world, schedule) for schedule in ("interleaved", "zerobubble") if has_zero_bubble()]
    return {"second third": second, "gradients": trace_cases(world, ["moe+fsdp+ep"]), "pipelines": work}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("experts")


@pytest.fixture(scope="module")
def two(root):
    return run_ranks(on_two_ranks, 2, root)


@pytest.fixture(scope="module")
def four(root, two):
    return run_ranks(on_four_ranks, 4, root)[0]


def test_the_gradients_of_experts_do_not_grow_with_the_expert_degree(four):
    assert_same_training(*four["gradients"]["moe+fsdp+ep"])


@pytest.mark.skipif(not has_zero_bubble(), reason="needs torch 2.13")
def test_a_zero_bubble_backward_pass_repeats_no_all_to_all_and_no_matmul(four):
    whole, halves = four["pipelines"]
    assert halves == whole and whole["rows"] == 4 * whole["weights"] > 0 < whole["exchange"]


def test_the_auxiliary_gradient_is_the_same_under_accumulation_data_parallelism_and_a_pipeline(two):
    found = two[0]["router gradients"]
    expected = found["at once"]
    errors = {name: (one - expected).norm() / expected.norm() for name, one in found.items()}
    assert errors.pop("no auxiliary loss") > 0.5 and max(errors.values()) < 1e-5


def test_routers_under_tensor_parallelism_stay_those_of_one_process(two):
    expected = run_ranks(routers_after_three_steps, 1, "moe")[0]
    for rank in two:
        assert_close(rank["routers"], [expected, expected], rtol=0, atol=1e-6)


def test_empty_experts_and_an_empty_rank_get_zeros_and_no_routing_compiles_again(two):
    for rank in two:
        loads, grads, graphs = rank["empty"]
        assert loads[0] != loads[1] and loads[2] == [12 * 32, 0, 0, 0] and graphs[0] == graphs[1] > 0
        assert grads[0].any() and not grads[1:].any()


def test_verify_puts_the_choices_of_every_layout_in_the_order_of_the_global_batch(two):
    first, *others = two[0]["choices"]
    assert first.shape == (4, 24 * 32, 2) and all((other != first).sum() <= 4 for other in others)  # but for a tie


def test_verify_accepts_only_routing_differences_that_rounding_explains(two):
    sound, broken = two[0]["verdicts"]
    assert sound["passed"] and not broken["passed"], sound["first_off"]


def test_the_norm_spans_the_dense_and_the_expert_mesh(two):
    assert [rank["norm"] for rank in two] == pytest.approx([13, 13])


@pytest.mark.parametrize(("case", "exchanges"), [("plain", 4), ("op", 4), ("full", 5)])
def test_a_moe_layer_syncs_with_the_host_once_and_dispatches_and_combines_each_row_once(two, case, exchanges):
    events, copies, groups, readers = two[0]["traffic"][case]
    sent = [event for event in events if isinstance(event, tuple)]
    # The counts, the scores there and their gradients back, and an even share of the rows for each of four experts.
    assert Counter(sent) == {(2, 4): 1, (12 * 32 * 2,): 2, (12 * 32 * 2 // 4, 64): 4 * exchanges} and copies == 1
    assert groups == {"default_pg", "expert"}  # no expert's weight or gradient travels
    assert readers <= {
        "_exchange_counts",
        "_spans",
        "by_columns",
    }  # the second is a CPU's alone; the last is told its size


def test_ranks_start_all_to_alls_in_one_order_whether_or_not_their_blocks_are_compiled(two):
    orders = [rank["traffic"][case][0] for rank in two for case in ("full", "full+traced")]
    assert all(order == orders[0] for order in orders)


@pytest.mark.parametrize(("case", "exposed"), [("plain", 3), ("full", 4)])
def test_every_all_to_all_overlaps_a_matmul_except_the_first_dispatch_and_the_last_forward_combine(two, case, exposed):
    under_way, found = [], 0
    for event in two[0]["traffic"][case][0]:
        if event == "matmul":
            under_way = [False] * len(under_way)
        elif event == "wait" and under_way:
            found += under_way.pop(0)
        elif isinstance(event, tuple) and event[1:] == (64,):
            under_way.append(True)
    assert found == exposed and not under_way


def test_a_checkpoint_resumes_at_other_expert_degrees(root, two, four):
    records = two[0]["first third"], four["second third"], train(root / "moving", MOE)
    assert [record["applied"]["layout"]["ep"] for record in records] == [2, 4, 1]
    for key in ("loss", "balance_loss"):
        assert curve(*records, key=key) == pytest.approx(curve(two[0]["straight"], key=key), abs=1e-5, rel=0)


def test_every_layout_reports_the_same_balance_and_load(two):
    for key in ("balance_loss", "expert_load_max", "expert_load_min"):
        expected = {step: value for step, value in curve(two[0]["straight"], key=key).items() if step <= 2}
        for record in two[0]["other layouts"]:
            assert curve(record, key=key) == pytest.approx(expected, abs=1e-5)


def test_the_record_and_tensorboard_have_the_moe_figures(root, two):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    record = two[0]["straight"]
    summary = record["summary"]
    assert summary["parameters"] - summary["active_parameters"] == 2 * 2 * 3 * 32 * 32
    assert summary["flops_source"] == "formula" and summary["flops_per_token_counted"] == summary["flops_per_token"]
    assert summary["breakdown"]["all_to_all"] > 0 and record["applied"]["routing"] == "learned"
    curves = EventAccumulator(str(next((root / "straight/tb").iterdir()))).Reload()
    tags = {"loss_metrics/balance_loss": "balance_loss", "experts/max_load": "expert_load_max"}
    for tag, key in (tags | {"experts/min_load": "expert_load_min"}).items():
        assert curves.Scalars(tag)[-1].value == pytest.approx(summary[key])


def test_a_changed_auxiliary_loss_on_resume_and_one_active_expert_get_warnings(tmp_path, caplog):
    single = MOE | {"model.n_active_experts": 1}
    train(tmp_path, single, {"training.steps": 1})
    assert "only the auxiliary loss trains the router" in caplog.text
    train(
        tmp_path, single, {"training.steps": 2, "model.moe_aux_loss_weight": 0.5, "debug.moe_force_load_balance": True}
    )
    assert "model.moe_aux_loss_weight was 1.0 and is now 0.5; debug.moe_force_load_balance was False" in caplog.text


def test_the_loss_is_the_language_models_alone_and_forced_balance_is_recorded(tmp_path):
    short = MOE | {"training.steps": 1, "debug.moe_force_load_balance": True, "model.n_experts": 8}
    strong, none = (train(tmp_path / str(w), short, {"model.moe_aux_loss_weight": w}) for w in (1, 0))
    assert strong["summary"]["final_loss"] == none["summary"]["final_loss"]
    assert strong["applied"]["routing"] == "forced_balance"
    figures = [strong["summary"][key] for key in ("balance_loss", "expert_load_max", "expert_load_min")]
    assert figures == pytest.approx([2, 1, 1])
    assert main(["report", str(tmp_path / "1"), "--out", str(tmp_path / "report.md")]) == 0
    assert "| forced balance |" in (tmp_path / "report.md").read_text()
