"""Find the commit that changed a metric. Exit code: 0 if one commit is confirmed as the cause, and otherwise 3."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from titan.cli.arguments import at_least, fraction, fresh_folder, new_parser, parse_with_overrides, print_json, seconds
from titan.runtime.signals import exit_on_termination
from titan.spec.errors import InputError

_FINDINGS = {
    "confirmed": "This commit changed it:",
    "ambiguous": "One of these commits changed it; the commits that would tell which one do not run:",
    "unconfirmed": "The search ended here, but the change is not confirmed. It may be spread over several commits, "
    "or need a higher --max-repeats:",
    "no_change": "No difference was found between the two ends. Check them, or raise --max-repeats.",
}


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("bisect", __doc__)
    parser.epilog = "With --config, --section.key value overrides a setting."
    add = parser.add_argument
    add("--good", required=True, help="a commit from before the change")
    add("--bad", default="HEAD", help="a commit from after the change (default: HEAD)")
    add("--repo", type=Path, default=Path(), help="the git repository (default: the working folder)")
    add("--build", help="a shell command to run once in each commit's worktree")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--config", help="train with this config, importing from each commit's worktree")
    what.add_argument("--command", help="run this shell command in each commit's worktree")
    add("--nproc", type=at_least(1), help="ranks, with --config (default: 1)")
    add(
        "--metric",
        help="a metric of the run, `loss`, or a metric of the result that --command writes under $TITAN_OUT "
        "(default: tokens_per_s_per_device; with --command, its wall time)",
    )
    add("--repeats", type=at_least(1), default=3, help="fewest launches of each commit (default: 3)")
    add("--max-repeats", type=at_least(2), default=20, help="most launches to confirm a change (default: 20)")
    add("--margin", type=fraction, default=0.03, help="a smaller difference counts as the same (default: 3%%)")
    add("--timeout", type=seconds, default=3600, help="seconds that one launch may take (default: 3600)")
    add("--out", type=Path, help="the launches go into a new folder in here (default: outputs/bisect)")
    add("--json", action="store_true", help="print JSON")
    return parser


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args, overrides = parse_with_overrides(parser, argv)
    if args.command is not None and (overrides or args.nproc):
        raise InputError("--nproc and settings apply only to --config; with --command, write them into the command")
    noise = [key for key in ("repeats", "max_repeats", "margin") if getattr(args, key) != parser.get_default(key)]
    if args.config and args.metric == "loss" and noise:
        raise InputError(f"--{noise[0].replace('_', '-')} does not apply to the loss, which has no noise; leave it out")

    from titan.bench.bisect import bisect_commits
    from titan.bench.job import BenchJob
    from titan.bench.measure import WALL_TIME
    from titan.bench.worktrees import Worktrees, commits_between, git
    from titan.explain import regressions
    from titan.report.document import interval_text, one_line
    from titan.results.quality import QUALITY_METRICS
    from titan.results.read import THROUGHPUT
    from titan.results.verdict import EXIT_CODES, UNDECIDED

    if args.config and args.metric in QUALITY_METRICS:
        raise InputError(
            f"bisect cannot follow {args.metric}, which takes several seeds at each commit; find where the training "
            "changed with --metric loss, and judge that commit with `titan compare --run commits`"
        )
    commits = commits_between(args.repo, args.good, args.bad)
    subject = BenchJob(args.config, overrides, args.nproc or 1) if args.config else args.command
    metric = args.metric or (THROUGHPUT if args.config else WALL_TIME)
    with exit_on_termination(), Worktrees(args.repo, args.build, fresh_folder(args.out, "bisect")) as trees:
        outcome = bisect_commits(
            commits, trees, subject, metric, args.timeout, args.repeats, args.max_repeats, args.margin
        )
    culprit = outcome.suspects[0] if outcome.status == "confirmed" else None
    causes = regressions.between(*outcome.launches, args.margin, with_saves=metric == WALL_TIME)
    if args.json:
        found = {"status": outcome.status, "culprit": culprit, "suspects": outcome.suspects, "metric": metric}
        change = {"ratio": outcome.change.value, "interval": outcome.change.interval}
        print_json({**found, **change, "skipped": outcome.skipped, **regressions.as_json(causes)})
    else:
        print(f"{metric}: {outcome.change.value:.3f}x ({interval_text(outcome.change.interval, '.3f')})")
        print(_FINDINGS[outcome.status])
        for commit in outcome.suspects:
            print(f"  {commit} {one_line(git(args.repo, 'log', '-1', '--format=%s', commit))}")
        for cause in causes:
            print(f"Why it is slower: {one_line(cause.describe())}")
        for reason in outcome.skipped.values():
            print(f"Skipped {one_line(reason)}")
    return 0 if culprit else EXIT_CODES[UNDECIDED]
