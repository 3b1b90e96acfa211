"""Jobs whose data changes at a step, and the tokens and loss that a job logs for each source."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.checkpoint.jobs import assert_identical, curve, job, one_rank, refusal, train, train_all
from tests.custom.models import own
from tests.ranks import run_ranks
from tests.spec.test_record_fields import assert_has_declared_types
from tests.tiny import flags
from titan.cli.main import main
from titan.spec.record import RunRecord
from titan.train.build import build_trainer

pytestmark = pytest.mark.slow

IDS = {"low": (0, 4), "middle": (4, 40), "high": (128, 256)}  # a row's ids show its source
SMALL = {"training.seq_len": 16, "training.global_batch_size": 4, "checkpoint.interval": 100}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, ids in IDS.items():
        np.save(folder / f"{name}.npy", np.random.default_rng(0).integers(*ids, 4000, np.uint16))
    return {name: str(folder / f"{name}.npy") for name in IDS}


@pytest.fixture(scope="module")
def phased(files):
    phases = [
        {"from_step": 3, "mixture": [f"1:{files['middle']}", f"2:{files['low']}"]},
        {"from_step": 7, "dataset_path": files["high"]},
    ]
    return SMALL | {"training.dataset_path": files["low"], "training.phases": phases}


@pytest.fixture(scope="module")
def unbroken(phased, tmp_path_factory):
    folder = tmp_path_factory.mktemp("phased")
    return folder, train(folder, phased, {"metrics.enable_tensorboard": True})


def by_source(record):
    return {
        (row["step"], name, key): value
        for row in record["windows"]
        for name, figures in row["sources"].items()
        for key, value in figures.items()
    }


def test_each_source_has_the_loss_of_its_rows_alone_and_logging_changes_no_bit(unbroken, phased, files):
    folder, record = unbroken
    expected, losses = {}, {}
    with one_rank() as world, (trainer := build_trainer(job(folder, phased), world)).loader:
        for step in range(1, 10):
            batch = replace(next(trainer.loader), sources=None)
            for name, (low, high) in IDS.items():
                if (is_own := (low <= batch.tokens) & (batch.tokens < high)).any():
                    [loss] = trainer.losses([replace(batch, labels=batch.labels.where(is_own, -100))])
                    expected[step, files[name], "tokens"] = int(loss.tokens)
                    expected[step, files[name], "loss"] = float(loss.total / loss.tokens)
            result = trainer.train_step(batch)
            losses[step] = float(result.loss.total / result.loss.tokens)
    assert by_source(record) == pytest.approx(expected, abs=1e-5) and curve(record) == losses
    assert [set(row["sources"]) for row in record["windows"][1:7:4]] == [
        {files["low"]},
        {files["low"], files["middle"]},
    ]
    tokens = {name: figures["tokens"] for name, figures in record["summary"]["sources"].items()}
    assert tokens == {files["low"]: (8 + 11) * 16, files["middle"]: 5 * 16, files["high"]: 12 * 16}
    [log], [events] = folder.glob("runs/*/metrics.jsonl"), folder.glob("tb/*")
    assert list(map(json.loads, log.read_text().splitlines())) == record["windows"]
    points = EventAccumulator(str(events)).Reload().Scalars(f"source_loss/{files['high']}")
    assert {one.step: one.value for one in points} == pytest.approx({step: losses[step] for step in (7, 8, 9)})
    assert [phase["from_step"] for phase in record["applied"]["phases"]] == [3, 7]
    assert_has_declared_types(RunRecord(**record))


@pytest.mark.parametrize(
    "settings",
    [
        {"training.dataset_format": "chat", "training.loss_chunks": 8},  # it leaves out chunks with no label
        {"model.name": "word_lstm", "model.n_heads": None, "model.n_kv_heads": None, "model.ffn_dim": None, "model.dropout": 0},
    ],
    ids=["conversations", "words"],
)  # fmt: skip
def test_each_row_gets_its_own_loss_and_the_gradients_stay_the_same(tmp_path, settings):
    config = job(tmp_path, SMALL, settings, {"training.mixture": ["1:synthetic", "1:synthetic"]})
    with one_rank() as world:
        trainer, plain = build_trainer(config, world), build_trainer(config, world)
        with trainer.loader:
            batch = next(trainer.loader)
        alone = list(plain.losses(batch.split(1)))
        rows = trainer.train_step(batch).sources
        plain.train_step(replace(batch, sources=None))
        assert rows.tokens == [int(loss.tokens) for loss in alone]
        assert rows.losses.tolist() == pytest.approx([float(loss.total) for loss in alone], rel=1e-6)
        assert_identical(trainer.optimizer.moments, plain.optimizer.moments)


TP, PP = {"parallelism.tensor_parallel_degree": 2}, {"parallelism.pipeline_parallel_degree": 2}
LAYOUTS = {
    "fsdp": {"training.local_batch_size": 1},
    "tp": TP,
    "tp_by_tokens": TP | {"parallelism.disable_loss_parallel": True, "training.loss_chunks": 2},
    "pp": PP,
    "cp": {"parallelism.context_parallel_degree": 2},
    "zero_bubble": PP | {"parallelism.pipeline_parallel_schedule": "InterleavedZeroBubble", "model.n_layers": 4},
    "compiled": {"compile.enable": True, "compile.backend": "aot_eager"},
}


@pytest.mark.parametrize(
    "names",
    [("tp", "tp_by_tokens", "pp"), pytest.param(("fsdp", "cp", "zero_bubble", "compiled"), marks=pytest.mark.thorough)],
)
def test_every_layout_logs_the_sources_as_one_process_does(unbroken, phased, tmp_path, names):
    jobs = {name: phased | LAYOUTS[name] | {"checkpoint.enable": False} for name in names}
    for name, record in run_ranks(train_all, 2, tmp_path, jobs)[0].items():
        expected = train(tmp_path / "deep", phased, {"model.n_layers": 4}) if name == "zero_bubble" else unbroken[1]
        assert by_source(record) == pytest.approx(by_source(expected), abs=1e-5), name


def test_a_resume_may_change_only_the_phases_that_have_not_begun(unbroken, phased, files, tmp_path):
    def with_phases(*phases):
        return phased | {"training.phases": list(phases)}

    second, third = phased["training.phases"]
    records = [train(tmp_path, with_phases(), {"training.steps": 2})]
    assert "sources" not in records[0]["windows"][0]
    records.append(train(tmp_path, with_phases(second, third | {"from_step": 9}), {"training.steps": 5}))
    for phases, message in (
        ([third], "its phase from step 3 (33.3% "),
        ([third | {"from_step": 3}], "the data of its phase from step 3 was"),
        ([second, third | {"from_step": 5}], "has trained steps 5 to 5 without the new phase from step 5"),
    ):
        error = refusal(tmp_path, with_phases(*phases))
        assert message in error and "Only phases after step 5 may change" in error
    assert curve(*records, train(tmp_path, phased)) == curve(unbroken[1])


def test_a_missing_file_of_a_late_phase_is_found_before_the_first_step(phased, tmp_path):
    record = train(tmp_path, phased, {"training.phases": [{"from_step": 9, "dataset_path": "no.npy"}]}, code=2)
    assert "in the phase from step 9 of training.phases: data path no.npy matches no file" in record["error"]
    assert not record["windows"]


def test_new_data_with_a_higher_loss_is_no_spike(files, tmp_path):
    settings = {"training.steps": 24, "lr_scheduler.total_steps": 99, "optimizer.lr": 3e-2, "training.on_spike": "stop"}
    phases = {"training.phases": [{"from_step": 22, "dataset_path": files["high"]}]}
    record = train(tmp_path, SMALL, settings, phases, {"training.dataset_path": files["low"]})
    assert curve(record)[22] > 3 * curve(record)[21] and "loss_spikes" not in record["summary"]


def test_a_changed_length_is_reported_with_both_rates(tmp_path, caplog):
    def resume(*settings):
        caplog.clear()
        return curve(train(tmp_path, SMALL, {"lr_scheduler.total_steps": None}, *settings), key="lr")

    first = resume({"training.steps": 6, "checkpoint.interval": 4})
    shorter = resume({"training.steps": 5, "checkpoint.load_step": 4})
    jump = f"jumps from {first[5]:.3g} to {shorter[5]:.3g} at step 5; set lr_scheduler.total_steps=6 to keep"
    assert jump in caplog.text
    longer = resume({"training.steps": 12})
    assert f"jumps from {shorter[5]:.3g} to {longer[6]:.3g} at step 6" in caplog.text
    resume({"training.steps": 6, "lr_scheduler.total_steps": 12, "checkpoint.load_step": 5})
    assert "jumps from" in caplog.text
    resume({"training.steps": 7, "lr_scheduler.total_steps": 12})
    assert "jumps" not in caplog.text


@pytest.mark.thorough
def test_the_sources_of_a_users_model_have_tokens_and_no_loss(phased, files, tmp_path):
    record = train(tmp_path, phased, own("by_hand"))
    assert record["windows"][-1]["sources"] == {files["high"]: {"tokens": 64}}


@pytest.mark.thorough
@pytest.mark.parametrize("words", [["verify"], ["plan", "--gpus=8", "--device=h100"]])
def test_other_commands_take_a_job_with_phases(tmp_path, words):
    (tmp_path / "job.toml").write_text('[[training.phases]]\nfrom_step = 900\ndataset_path = "later.npy"\n')
    settings = {"job.dump_folder": tmp_path, "training.seq_len": 32, "training.on_spike": "rollback"}
    assert main([*words, f"--config={tmp_path / 'job.toml'}", "--checkpoint.enable", *flags(settings)]) == 0
