"""Find the commit that changed a metric. Exit code: 0 for one confirmed culprit, else 3."""

import logging
from collections.abc import Sequence
from pathlib import Path

from titan.cli import arguments
from titan.spec.errors import InputError

log = logging.getLogger(__name__)

_FINDINGS = {
    "confirmed": "This commit changed it:",
    "ambiguous": "One of these commits changed it; those that would tell which do not run:",
    "unconfirmed": "The search ended here, but the change is not confirmed. It may be spread over several commits, "
    "or need a higher --max-repeats:",
    "no_change": "The two ends are not shown to differ. Check them, or raise --max-repeats.",
}


def run(argv: Sequence[str]) -> int:
    parser = arguments.new_parser("bisect", __doc__)
    parser.epilog = "With --config, --section.key value overrides a setting."
    parser.add_argument("--good", required=True, help="a commit from before the change")
    parser.add_argument("--bad", default="HEAD", help="a commit from after it (HEAD)")
    parser.add_argument("--repo", type=Path, default=Path(), help="the git repository (.)")
    parser.add_argument("--build", help="a shell command to run once in each commit's worktree")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--config", help="train with this config, importing from each commit's worktree")
    what.add_argument("--command", help="run this shell command in each commit's worktree")
    parser.add_argument("--nproc", type=arguments.at_least(1), help="ranks, with --config (1)")
    parser.add_argument(
        "--metric",
        help="a metric of the run or `loss`, or one of the result that --command writes under $TITAN_OUT "
        "(tokens_per_s_per_device; with --command, its wall time)",
    )
    parser.add_argument("--repeats", type=arguments.at_least(1), default=3, help="least launches of a commit (3)")
    parser.add_argument("--max-repeats", type=arguments.at_least(2), default=20, help="most in a confirmation (20)")
    parser.add_argument("--margin", type=arguments.fraction, default=0.03, help="what counts as the same (3%%)")
    parser.add_argument("--timeout", type=arguments.seconds, default=3600, help="seconds a launch may take (3600)")
    parser.add_argument("--out", type=Path, help="where a new folder keeps the launches (outputs/bisect)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args, overrides = arguments.parse_with_overrides(parser, argv)
    if args.command is not None and (overrides or args.nproc):
        raise InputError("--nproc and settings apply only to --config; with --command, write them into the command")
    noise = [key for key in ("repeats", "max_repeats", "margin") if getattr(args, key) != parser.get_default(key)]
    if args.config and args.metric == "loss" and noise:
        raise InputError(f"--{noise[0].replace('_', '-')} does not apply to the loss, which has no noise; leave it out")

    from titan.bench.bisect import Bisection, bisect_loss
    from titan.bench.job import BenchJob
    from titan.bench.measure import WALL_TIME, measure_command, measure_job, only_record, only_value
    from titan.bench.worktrees import Worktrees, commits_between, git
    from titan.report.document import interval_text, one_line
    from titan.results.compare import UNDECIDED
    from titan.results.loss import LOSS
    from titan.results.read import THROUGHPUT, Results
    from titan.runtime.signals import exit_on_termination

    commits = commits_between(args.repo, args.good, args.bad)
    metric = args.metric or (THROUGHPUT if args.config else WALL_TIME)
    out = arguments.fresh_folder(args.out, "bisect")
    log.info(f"{len(commits) - 1} commits; launches are kept in {out}")
    with exit_on_termination(), Worktrees(args.repo, args.build, out) as trees:

        def train(commit: str) -> Results:
            job = BenchJob(args.config, overrides, args.nproc or 1, checkout=(tree := trees.checkout(commit)))
            return measure_job(job, tree.name, out, args.timeout)

        def measure(commit: str) -> float:
            if args.config:
                return only_value(train(commit), metric)
            return measure_command(args.command, metric, trees.checkout(commit), out, args.timeout)

        if args.config and metric == LOSS:
            outcome = bisect_loss(commits, lambda commit: only_record(train(commit)))
        else:
            outcome = Bisection(commits, measure, args.repeats, args.max_repeats, args.margin).run()
    culprit = outcome.suspects[0] if outcome.status == "confirmed" else None
    if args.json:
        found = {"status": outcome.status, "culprit": culprit, "suspects": outcome.suspects, "metric": metric}
        change = {"ratio": outcome.change.value, "interval": outcome.change.interval}
        arguments.print_json({**found, **change, "skipped": outcome.skipped})
    else:
        print(f"{metric}: {outcome.change.value:.3f}x ({interval_text(outcome.change.interval, '.3f')})")
        print(_FINDINGS[outcome.status])
        for commit in outcome.suspects:
            print(f"  {commit} {one_line(git(args.repo, 'log', '-1', '--format=%s', commit))}")
        for reason in outcome.skipped.values():
            print(f"Skipped {one_line(reason)}")
    return 0 if culprit else UNDECIDED
