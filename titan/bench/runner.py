"""Runs a sweep's launches, alternating between its cases, and continues where an earlier call stopped."""

import hashlib
import logging
import re
import shlex
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from filelock import FileLock, Timeout

from titan.bench import provenance
from titan.bench.interleave import in_turn
from titan.bench.job import Slurm, describe_outcome, launch_job, new_record, slurm_command
from titan.bench.seeds import SEED
from titan.bench.stale import change_in_records, first_change, stale_error
from titan.bench.sweep import Case, Sweep
from titan.data.sources.resolve import matching_paths
from titan.micro.torchrec_install import check_torchrec
from titan.mlperf.requirements import check_task_data
from titan.results.manifest import MANIFEST_NAME, PlannedCase, SweepManifest, read_manifest
from titan.results.quality import QUALITY_METRICS
from titan.results.read import case_of, load_results
from titan.results.trained_runs import ending_of, target_of, validates
from titan.runtime.slurm import SCRIPT
from titan.spec.config import JobConfig
from titan.spec.errors import InputError, TitanError
from titan.spec.failure import Failure
from titan.spec.files import write_atomically
from titan.spec.load import flatten
from titan.spec.record import RECORD_NAME, RunRecord, new_run_id, read_record
from titan.spec.secrets import redact_values

log = logging.getLogger(__name__)


def slurm_of(sweep: Sweep) -> Slurm | None:
    """Returns how the sweep submits to Slurm, or None if it runs here.

    Outside a checkout, the default script is the one in the package. The checkout's script only wraps that one.
    """
    if sweep.launcher != "slurm":
        return None
    is_packaged = sweep.slurm_script == Slurm.script and not Path(Slurm.script).is_file()
    return Slurm(str(SCRIPT) if is_packaged else sweep.slurm_script, sweep.slurm_options)


def command_line(sweep: Sweep, case: Case) -> str:
    """Returns the shell command that launches a case once."""
    slurm = slurm_of(sweep)
    if slurm is None:
        return shlex.join(["titan", *case.job.arguments])
    return shlex.join(["env", f"CONFIG_FILE={case.job.config}", *slurm_command(case.job, slurm, sweep.timeout_seconds)])


def run_sweep(sweep: Sweep, cases: list[Case], out: Path, retry_failed: bool = False) -> None:
    """Runs the launches of `cases` that `out` does not hold yet."""
    if sweep.benchmark == "embeddings":
        check_torchrec()
    if slurm := slurm_of(sweep):
        if not shutil.which("sbatch"):
            raise InputError('launcher = "slurm" needs sbatch, which is not on PATH; run this on a login node')
        if not Path(slurm.script).is_file():
            raise InputError(f"slurm_script: {slurm.script} is not here; correct it, or remove the key")
    else:  # under Slurm, the data may be on the compute nodes alone
        for case in cases:
            if isinstance(case.config, JobConfig):
                check_task_data(case.config, matching_paths, trains=True)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"another sweep is writing to {out}; wait for it, or choose another --out") from None
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}; choose another --out") from None
    with lock:
        manifest, renewed = _plan(sweep, cases, out)
        by_quality = sweep.rank_by in QUALITY_METRICS
        turns = [(case, repeat) for repeat in range(sweep.repeats) for case in in_turn(cases, repeat)]
        due = [
            (case, repeat)
            for case, repeat in turns
            if not _is_done(_folder(out, case, repeat), retry_failed or case.name in renewed)
        ]
        if retry_failed:
            due = _without_misses(due, out, by_quality, renewed)
        if len(due) < len(turns):
            log.info(f"{len(turns) - len(due)} of {len(turns)} launches are already in {out}")
        try:
            _run_launches(sweep, due, out, manifest)
        except (KeyboardInterrupt, SystemExit):
            log.info(f"stopped; the finished launches are in {out}, and the same command continues the sweep")
            raise


def _plan(sweep: Sweep, cases: list[Case], out: Path) -> tuple[SweepManifest, set[str]]:
    """Writes the manifest, and returns it with the cases whose earlier failures had other software or inputs."""
    path = out / MANIFEST_NAME
    manifest = read_manifest(path) if path.exists() else SweepManifest(cases={})
    results = {name: _results(out / slug(name)) for name in manifest.cases}
    records = [record for found in results.values() for record in found]
    software = provenance.software() | provenance.surroundings(sweep.launcher == "local")
    change = first_change(manifest.software, software) if manifest.software else "an earlier version of titan"
    if sweep.launcher == "local":  # a Slurm script may start an environment of its own
        change = change_in_records(records, software) or change
    if change and records:
        raise stale_error(out, change)
    manifest.software, renewed = software, set(manifest.cases) if change else set()
    manifest.rank_by = sweep.rank_by
    for case in cases:
        checked = case.config
        config, defaults = (flatten(one.model_dump(mode="json")) for one in (checked, type(checked)()))
        settings = redact_values({key: value for key, value in config.items() if value != defaults.get(key)})
        settings |= {"nproc": case.job.nproc, "nodes": case.job.nodes}
        settings |= {"benchmark": sweep.benchmark} if sweep.benchmark != "train" else {}
        before = manifest.cases.get(case.name, PlannedCase(repeats=0, settings=settings))
        if changed := [key for key in settings | before.settings if settings.get(key) != before.settings.get(key)]:
            raise InputError(
                f"{out} holds the case {case.name!r} with another {changed[0]}, and the two must not mix; "
                "choose another --out, or rename the case"
            )
        inputs = provenance.inputs(checked)
        if change := first_change(before.inputs, inputs):
            if results.get(case.name):
                raise stale_error(out, change)
            renewed.add(case.name)
        started = sum(_folder(out, case, repeat).exists() for repeat in range(before.repeats))
        repeats = max(sweep.repeats, started)
        seeds = _planned_seeds(sweep, case, before, out)[:repeats]
        manifest.cases[case.name] = PlannedCase(repeats=repeats, settings=settings, inputs=inputs, seeds=seeds)
    write_atomically(path, manifest.model_dump_json(indent=2) + "\n")
    return manifest, renewed


def _planned_seeds(sweep: Sweep, case: Case, before: PlannedCase, out: Path) -> list[int]:
    """Returns each repeat's seed, or nothing for a sweep without seeds. A repeat that has run keeps its seed."""
    if not (sweep.seeds or before.seeds):
        return []
    own = flatten(case.config.model_dump())[SEED]
    then, now = before.seeds or [own] * before.repeats, sweep.seeds or [own] * sweep.repeats
    for repeat, (old, new) in enumerate(zip(then, now, strict=False)):
        if old != new and _folder(out, case, repeat).exists():
            remedy = f"begin seeds with {then} and add new ones after those, or choose" if before.seeds else "choose"
            raise InputError(
                f"{out} holds repeat {repeat + 1} of the case {case.name!r} with the seed {old}, not {new}; "
                f"{remedy} another --out"
            )
    return [*now, *then[len(now) :]]


def _results(case_folder: Path) -> list[RunRecord]:
    """Returns the finished launches of a case that did not fail."""
    records = []
    for path in case_folder.glob(f"*/runs/*/{RECORD_NAME}"):
        with suppress(InputError):  # that launch will be repeated
            records.append(read_record(path))
    return [one for one in records if case_of(one) and one.status in ("ok", "skipped") and not one.stand_in]


def _require_unchanged(manifest: SweepManifest, case: Case) -> None:
    """Stops the sweep if its software or inputs have changed. A commit that leaves the source as it is does not."""
    before = manifest.software | manifest.cases[case.name].inputs
    now = manifest.software | provenance.software() | provenance.inputs(case.config)
    if change := first_change(*({**one, provenance.COMMIT: ""} for one in (before, now))):
        raise TitanError(
            f"the sweep stopped, as its last launch may have run with {change}; undo that and give the same "
            "command again, or choose another --out"
        )


def slug(name: str) -> str:
    """Returns a file name for a case. A hash separates names that differ only in capitals or punctuation."""
    words = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")
    return name if name == words[:60] else f"{words[:60] or 'case'}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _folder(out: Path, case: Case, repeat: int) -> Path:
    return out / slug(case.name) / f"{repeat + 1:02}"


def _is_done(folder: Path, retry_failed: bool) -> bool:
    """Whether a launch is done, which is when its record names its case. One on the stand-in GPU is never done."""
    try:
        records = [read_record(path) for path in folder.glob(f"runs/*/{RECORD_NAME}")]
    except InputError as error:
        log.warning(f"{error.cause}; that launch will be repeated")
        return False
    ended = [record for record in records if case_of(record) and not record.stand_in]
    return any(record.status in ("ok", "skipped") or not retry_failed for record in ended)


def _without_misses(
    due: list[tuple[Case, int]], out: Path, by_quality: bool, renewed: set[str]
) -> list[tuple[Case, int]]:
    """Leaves out the runs that diverged or timed out, since trying one until it succeeds would drop a miss."""
    kept = [
        (case, repeat)
        for case, repeat in due
        if case.name in renewed or not _holds_miss(_folder(out, case, repeat), by_quality)
    ]
    if misses := len(due) - len(kept):
        log.warning(
            f"{misses} of the failed launches diverged or timed out, and a miss is a result, so they are not repeated; "
            "to try other settings or a longer --timeout, choose another --out"
        )
    return kept


def _holds_miss(folder: Path, by_quality: bool) -> bool:
    """A run with a target can be ranked by it later, so its miss counts whatever the sweep is ranked by now."""
    for path in folder.glob(f"runs/*/{RECORD_NAME}"):
        with suppress(InputError):  # that launch will be repeated
            for launch in load_results(path).unfinished:
                record = launch.record
                is_judged = launch.case and validates(record) and (by_quality or target_of(record) is not None)
                if is_judged and ending_of(record) in ("diverged", "timed out"):
                    return True
    return False


def _run_launches(sweep: Sweep, due: list[tuple[Case, int]], out: Path, manifest: SweepManifest) -> None:
    began = time.monotonic()
    refusals: dict[str, Failure | None] = {}  # by case, from `titan verify`
    skips: dict[str, RunRecord] = {}
    for done, (case, repeat) in enumerate(due):
        folder = _folder(out, case, repeat)
        if folder.exists():
            # Its checkpoints would turn the new launch into a resumed one.
            (out / ".set-aside").mkdir(exist_ok=True)
            folder.rename(out / ".set-aside" / f"{folder.parent.name}-{folder.name}-{new_run_id()}")
        if sweep.verify and case.name not in refusals:
            refusals[case.name] = _verify(case, folder.parent, sweep.timeout_seconds)
        left = timedelta(seconds=round((time.monotonic() - began) / max(done, 1) * (len(due) - done)))
        which = f"seed {sweep.seeds[repeat]}" if sweep.seeds else f"repeat {repeat + 1}"
        log.info(f"[{done + 1}/{len(due)}] {case.name}, {which}" + (f" ({left} left)" if done else ""))
        if refusal := refusals.get(case.name):
            path, record = new_record(case.job, folder)
            record.fail(refusal)
        elif skip := skips.get(case.name):  # what the device could not do then, it cannot do now
            path, fresh = new_record(case.job, folder)
            record = skip.model_copy(update={"id": fresh.id})
        else:
            path, record = launch_job(case.job_of(sweep, repeat), folder, sweep.timeout_seconds, slurm_of(sweep))
            _require_unchanged(manifest, case)
        if record.status == "skipped":
            skips[case.name] = record
        stamp = {"case": case.name, "sweep": manifest.id} | ({"verified": not refusal} if sweep.verify else {})
        record.model_copy(update=stamp).write(path)
        log.info(f"  {describe_outcome(record, folder)}")


def _verify(case: Case, folder: Path, timeout_s: float) -> Failure | None:
    """Returns why the case must not be timed, or None if it passes `titan verify`."""
    log.info(f"verifying {case.name}")
    exited = case.job.run(case.job.command("verify"), folder / "verify.log", timeout_s)
    if exited.failure is None:
        return None
    cause = f"not timed, as titan verify failed: {exited.failure}"
    return replace(exited.failure, cause=cause, remedy=f"see {exited.log}")
