"""The predicted tensor memory against the trainer's, real and on fake tensors."""

import pytest
import torch

from tests.plan.cases import SMALL, fake_peak, job_of, settings, small_settings, tracked_peaks
from tests.ranks import run_ranks
from titan.models.decoder import Decoder
from titan.plan.memory import rank_memory
from titan.plan.schedule import peak_states
from titan.spec.shapes import DecoderShape
from titan.verify.tracker import TensorTracker


def test_the_tracker_agrees_with_the_allocator():
    model = Decoder(DecoderShape(64, 3, 4, 2, 192, 1000), loss_chunks=2, attention_backend="flash")
    model.build_position_tables(range(64), torch.device("cpu"))
    tokens = torch.zeros(4, 64, dtype=torch.long)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(tokens, tokens).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    allocated = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    model.zero_grad()
    with TensorTracker() as tracker:
        tracker.add(weights := [*model.parameters(), model.rope, tokens])
        model(tokens, tokens).backward()
    assert tracker.peak_bytes - sum(weight.nbytes for weight in weights) == pytest.approx(int(allocated), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", SMALL)
def test_the_predicted_peak_of_every_rank_is_within_5_percent_of_a_real_jobs(ranks):
    cases = {name: small_settings(case) for name, case in SMALL[ranks].items()}
    errors = {}
    for rank, peaks in enumerate(run_ranks(tracked_peaks, ranks, list(cases.values()))):
        for (name, case), peak in zip(cases.items(), peaks, strict=True):
            job = job_of(None, ranks, case)
            errors[name, rank] = rank_memory(job, rank * job.layout.pp // ranks).tensors / peak - 1
    assert not {case: f"{error:+.1%}" for case, error in errors.items() if abs(error) > 0.05}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "ranks", "case"),
    [
        ("llama_8b", 8, settings(layers=6)),
        ("llama_70b", 64, settings(layers=4, compile=False, pp=2, local=2, option="op")),
    ],
)
def test_a_short_model_of_real_width_peaks_within_5_percent_on_fake_tensors(preset, ranks, case):
    job = job_of(preset, ranks, case)
    last = rank_memory(job, job.layout.pp - 1)
    assert last.tensors == pytest.approx(fake_peak(preset, ranks, case, last.rank), rel=0.05)


def test_weights_gradients_and_optimizer_state_have_their_textbook_sizes():
    job = job_of("llama_70b", 64, settings(tp=1, local=1))
    parts, share = rank_memory(job, 0).parts, 70_553_706_496 / 64
    assert (parts["weights"], parts["optimizer"]) == (4 * share, 8 * share)


@pytest.mark.parametrize(("degree", "microbatches"), [(2, 2), (2, 6), (4, 4), (4, 16), (3, 8)])
def test_micro_batches_in_flight_follow_pytorchs_interleaved_schedule(degree, microbatches):
    from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

    for rank, actions in enumerate(get_schedule_ops("Interleaved1F1B", degree, microbatches, 2)):
        in_flight, seen = [0, 0], set()
        for action in filter(None, actions):
            change = {"FORWARD": 1, "FULL_BACKWARD": -1}.get(action.computation_type.name, 0)
            in_flight[action.stage_index // degree] += change
            seen.add(tuple(in_flight))
        ours = {state.in_flight for state in peak_states("Interleaved1F1B", degree, rank, microbatches)}
        assert ours <= seen and max(map(sum, ours)) == max(map(sum, seen))
