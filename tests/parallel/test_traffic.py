"""A step does no needless work: it makes the collectives that its shape calls for, and the host reads nothing."""

from functools import cache
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from tests.parallel.layouts import case_config
from tests.parallel.watch import Traffic, Watch
from tests.ranks import run_cases
from titan.metrics.ceiling import Peak
from titan.metrics.profiler import Profiler
from titan.parallel.pipeline import DEFERS_REDUCTIONS
from titan.runtime.watchdog import Watchdog
from titan.spec.layout import resolve_layout
from titan.spec.load import with_overrides
from titan.spec.model import flavor_shape
from titan.spec.pipeline import split_stages
from titan.train.build import build_trainer
from titan.train.loop import Loop
from titan.train.recorder import Recorder

pytestmark = pytest.mark.slow

LAYOUTS = {
    2: [
        "ddp", "fsdp", "fsdp+tied", "fsdp+never", "fsdp+always+chunked", "fsdp+bfloat16", "fsdp+never+narrow",
        "fsdp+never+reduced", "fsdp+float8gather",
        "tp", "tp+chunked+pointwise+traced", "tp+full", "tp+wholehead", "tp+float8", "cp", "cp+op+documents", "pp",
        "fsdp+muon",
    ],
    4: [
        "ddp+fsdp", "fsdp+tp", "fsdp+cp", "tp+cp", "tp+pp", "cp+pp", "ddp+pp", "fsdp+pp", "fsdp+pp+narrow", "fsdp+pp+gpipe+tied",
        "fsdp+pp+interleaved", "fsdp+pp+interleaved+narrow",
    ],
}  # fmt: skip
if (
    DEFERS_REDUCTIONS
):  # there, PyTorch frees a stage's weights whenever it reduces, as it must for each round in bfloat16
    LAYOUTS[4] = [case for case in LAYOUTS[4] if "narrow" not in case]
CASES = {ranks: [case + more for case in cases for more in ("", "+accumulation")] for ranks, cases in LAYOUTS.items()}
# Every layout is watched with accumulation. Without it, which is a step's last round alone, others need --thorough.
ALSO_IN_ONE_ROUND = {"ddp", "fsdp", "pp"}
# These read tensors that are on the host in a GPU job too: the signal that the ranks agree on, and the loader's batch.
# The last is in a kernel that only a CPU job runs.
HOST_ONLY = {"max", "_attention_span", "_batch_info", "_each_document"}


class WatchedLoop(Loop):
    """Watches the second of three steps, from its start to that of the next. No log window ends there."""

    def _step(self, step):
        if step == 2:
            self.watch = Watch().__enter__()
        elif step == 3:
            self.watch.__exit__(None, None, None)
        return super()._step(step)


def watch_cases(world, cases, folder):
    seen = {}
    for case in cases:
        torch._dynamo.reset()
        settings = {"training.steps": 3, "metrics.log_freq": 3, "metrics.warmup_steps": 1, "job.dump_folder": folder}
        settings["training.dataset"] = "builtin" if "documents" in case else "synthetic"  # which opens sooner
        config = with_overrides(case_config(case, world.size), settings)
        # Leaves FSDP the collectives that it has on NCCL.
        with mock.patch.multiple(
            FSDPModule, set_custom_all_gather=mock.DEFAULT, set_custom_reduce_scatter=mock.DEFAULT
        ):
            trainer = build_trainer(config, world)
        recorder = Recorder(config, world, [])
        recorder.start_clock(None)
        watchdog = Watchdog(world, recorder.fail)
        profiler = Profiler(config.profiling, recorder.folder, world.device, world.rank)
        loop = WatchedLoop(trainer, recorder, watchdog, profiler, Peak(1e12, "user"), None, None)
        loop.run()
        recorder.end()
        watchdog.stop()
        trainer.loader.close()
        seen[case] = loop.watch.traffic.table(), loop.watch.readers
    return seen


@pytest.fixture(scope="module")
def watched(request, tmp_path_factory):
    """The selected cases share their ranks."""
    items = [item for item in request.session.items if item.module is request.module and "case" in item.fixturenames]
    selected = {(item.callspec.params["ranks"], item.callspec.params["case"]) for item in items}

    @cache
    def on(ranks):
        cases = [case for case in CASES[ranks] if (ranks, case) in selected]
        try:
            return run_cases(watch_cases, ranks, cases, str(tmp_path_factory.mktemp("runs")))
        except AssertionError as error:
            return str(error)

    def by_rank(ranks, case):
        assert isinstance(on(ranks), list), on(ranks)
        return [seen[case] for seen in on(ranks)]

    return by_rank


class Needs:
    """What one rank's step has to send, from the textbook. All sizes here divide evenly."""

    def __init__(self, case, ranks, rank):
        self.asked = set(case.split("+"))
        config = case_config(case, ranks)
        self.shape = shape = flavor_shape(config.model)
        self.layout = layout = resolve_layout(config, ranks)
        self.rank, self.chunks = rank, max(config.training.loss_chunks, 1)
        self.stages = split_stages(shape, config.parallelism, layout)[rank * layout.pp // ranks :: layout.pp]
        rows = config.parallelism.pipeline_parallel_microbatch_size if layout.pp > 1 else layout.local_batch_size
        self.passes = layout.global_batch_size // layout.dp // rows
        self.tokens = rows * layout.seq_len // layout.cp
        self.width = 2 if "bfloat16" in self.asked else 4
        self.shards = layout.dp_shard * layout.cp
        self.kv = shape.dim * shape.n_kv_heads // shape.n_heads
        self.matrices = [shape.dim * n // layout.tp for n in 2 * [shape.dim, self.kv] + 3 * [shape.ffn_dim]]
        self.vocabulary = shape.vocab_size * shape.dim // (1 if "wholehead" in self.asked else layout.tp)
        self.traffic = Traffic()

    def table(self):
        add = self.traffic.add
        add("default_pg", "all_reduce", 8)  # the count of real tokens
        add("default_pg", "all_reduce", 4)  # the gradient's norm
        add("host", "all_reduce", 8)  # whether a rank got a signal
        for stage in self.stages:
            self.data_parallel(stage)
            if self.layout.tp > 1:
                self.tensor_parallel(stage)
            if self.layout.cp > 1:
                # Every rank needs at least one KV head.
                kv = max(self.kv, self.layout.tp * self.layout.cp * self.shape.head_dim)
                for channels in (self.shape.dim + 2 * kv, self.shape.dim):  # into attention, and out of it
                    size = self.tokens * channels // self.layout.tp * self.width
                    add("context", "all_to_all", size, 2 * self.passes * len(stage.layers))
            neighbours = (not stage.first) + (not stage.last)
            for kind in ("send", "recv"):
                size = self.tokens * self.shape.dim // self.layout.tp * self.width
                add("pipeline", kind, size, self.passes * neighbours)
        self.after_the_passes()
        return self.traffic.table()

    def data_parallel(self, stage):
        add, layout, tied = self.traffic.add, self.layout, self.shape.tie_embeddings
        kept = "never" in self.asked or layout.pp > 1
        always, narrow, reduced = (one in self.asked for one in ("always", "narrow", "reduced"))
        # Elements of matrices and of the rest, and whether the backward pass has to gather them again.
        units = [
            (sum(self.matrices), 2 * self.shape.dim, always or not (tied and layer == stage.layers[-1]))
            for layer in stage.layers
        ]
        units += [(0, self.vocabulary, False)] * (0 if tied else stage.first + stage.last)
        if root := stage.last * self.shape.dim + (tied and (stage.first or stage.last)) * self.vocabulary:
            units.append((0, root, always))
        for matrices, rest, again in units:
            whole = (matrices + rest) * (2 if narrow else 4)
            if self.shards > 1:
                gathered = matrices * (1 if "float8gather" in self.asked else self.width) + rest * self.width
                add("fsdp", "all_gather", gathered, 1 if kept else layout.accumulation * (1 + again))
                add("fsdp", "reduce_scatter", whole, 1 if kept and not (narrow or reduced) else layout.accumulation)
            add("replicas", "all_reduce", whole // self.shards, layout.dp_replicate > 1)

    def tensor_parallel(self, stage):
        add, elements = self.traffic.add, self.tokens * self.shape.dim
        blocks = self.passes * len(stage.layers)
        # Each half of a block gathers and scatters once, forward and backward. Recomputation repeats the gathers,
        # and, if it keeps nothing, the scatter that the second half starts from.
        gathers = 4 + 2 * bool({"full", "op", "pointwise"} & self.asked)
        add("tensor", "all_gather", elements * (1 if "float8" in self.asked else self.width), gathers * blocks)
        add("tensor", "all_reduce", self.width, 4 * blocks * ("float8" in self.asked))  # the scales
        add("tensor", "reduce_scatter", elements * self.width, (4 + ("full" in self.asked)) * blocks)
        if "wholehead" not in self.asked:
            for kind in ("all_gather", "reduce_scatter"):
                add("tensor", kind, elements * self.width, self.passes * (stage.first + stage.last))
            statistics = 2 * 4 * self.tokens // self.chunks * self.layout.tp
            add("tensor", "all_gather", statistics, self.passes * self.chunks * stage.last)

    def after_the_passes(self):
        add, layout, layers = self.traffic.add, self.layout, sum(len(stage.layers) for stage in self.stages)
        first, last = self.stages[0].first, self.stages[-1].last
        unsplit = (2 * layers + last) * self.shape.dim + ("wholehead" in self.asked) * (first + last) * self.vocabulary
        add("tensor", "all_reduce", 4 * unsplit // self.shards, layout.tp > 1)
        shared = self.shape.tie_embeddings and layout.pp > 1 and (first or last)
        add("pipeline_ends", "all_reduce", 4 * self.vocabulary // self.shards, shared)
        add("fsdp", "all_reduce", 4 * len(self.matrices) * layers, "float8gather" in self.asked)  # the weights' scales
        if "muon" in self.asked:  # in a round, a rank sends a piece of each matrix and gets one whole; then the reverse
            sizes, ranks = sorted(self.matrices * layers, reverse=True), layout.world_size
            for start in range(0, len(sizes), ranks):
                add(
                    "stage",
                    "all_to_all",
                    4 * max(sum(sizes[start : start + ranks]) // ranks, sizes[start + self.rank]),
                    2,
                )


EVERY = [
    pytest.param(ranks, case, marks=[] if "accumulation" in case or case in ALSO_IN_ONE_ROUND else pytest.mark.thorough)
    for ranks, cases in CASES.items()
    for case in cases
]


@pytest.mark.parametrize(("ranks", "case"), EVERY)
def test_a_step_makes_just_the_collectives_that_its_shape_needs(watched, ranks, case):
    for rank, (traffic, _) in enumerate(watched(ranks, case)):
        assert traffic == Needs(case, ranks, rank).table(), f"rank {rank}"


@pytest.mark.parametrize(("ranks", "case"), EVERY)
def test_between_log_windows_the_host_reads_no_value_of_the_device(watched, ranks, case):
    for _, readers in watched(ranks, case):
        assert "max" in readers and readers <= HOST_ONLY


@pytest.mark.parametrize("read", [float, bool, torch.Tensor.nonzero, lambda x: x.tolist(), lambda x: x[x > 0]])
def test_the_watcher_detects_every_kind_of_host_sync(read):
    with Watch() as watch:
        value = torch.ones(1) * 2
        assert not watch.readers
        read(value)
    assert watch.readers
