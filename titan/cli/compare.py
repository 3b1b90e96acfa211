"""Compare B with A. Exit code: 0 if every metric is the same or better, 1 if any is worse, and 3 if undecided."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from titan.cli.arguments import at_least, fraction, fresh_folder, new_parser, parse_with_overrides, print_json, seconds
from titan.runtime.signals import exit_on_termination
from titan.spec.errors import InputError
from titan.spec.overrides import parse_overrides

if TYPE_CHECKING:
    from titan.bench.compare_live import LiveComparison

log = logging.getLogger(__name__)


def _parser() -> tuple[argparse.ArgumentParser, list[argparse.Action]]:
    """Returns the parser, and the options that need --run."""
    parser = new_parser("compare", __doc__)
    add = parser.add_argument
    add("a", metavar="A", help="the baseline: a result file or folder, or with --run a config, commit or Python")
    add("b", metavar="B", help="the candidate")
    add("--metric", action="append", default=[], help="judge only this name or pattern; repeatable")
    add("--margin", type=fraction, default=0.03, help="a smaller difference counts as no change (default: 3%%)")
    add("--loss-margin", type=fraction, default=0.005, help="the same for validation_loss (default: 0.5%%)")
    add("--alpha", type=fraction, default=0.05, help="the accepted chance of any false alarm (default: 5%%)")
    add("--any-model", action="store_true", help="also compare models of different shapes or sizes")
    add("--fail-on", choices=["worse"], help="as a CI gate: pass metrics within their noise, and fail if B did not run")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown")
    add = parser.add_argument_group(
        "launching A and B", "--section.key value overrides a setting of both."
    ).add_argument
    add("--run", choices=["configs", "commits", "pythons"], help="launch A and B alternately; this says what they are")
    benchmarks = ["train", "optimizer", "embeddings"]
    return parser, [
        add("--benchmark", choices=benchmarks, default="train", help="what to launch (default: train)"),
        add("--config", help="the config that two commits or two Pythons run"),
        add("--set-a", action="append", metavar="KEY=VALUE", help="a setting of A alone; repeatable"),
        add("--set-b", action="append", metavar="KEY=VALUE", help="a setting of B alone; repeatable"),
        add("--nproc", type=at_least(1), default=1, help="ranks (default: 1)"),
        add("--max-repeats", type=at_least(2), default=20, help="the most launches per side (default: 20)"),
        add("--timeout", type=seconds, default=3600, help="seconds that one launch may take (default: 3600)"),
        add("--repo", type=Path, help="the repository of the commits (default: the working folder)"),
        add("--build", help="a shell command to run once in each commit's worktree"),
        add("--out", type=Path, help="the launches go into a new folder in here (default: outputs/compare)"),
    ]


def run(argv: Sequence[str]) -> int:
    parser, needing_run = _parser()
    args, overrides = parse_with_overrides(parser, argv)
    given = [one.option_strings[0] for one in needing_run if getattr(args, one.dest) != one.default]
    if not args.run and (given or overrides):
        raise InputError(f"{[*given, *overrides][0]} applies only to launches; add --run, or leave it out")
    if set(args.metric) == {"validation_loss"} and args.margin != parser.get_default("margin"):
        raise InputError("--margin does not apply to validation_loss; use --loss-margin")

    from titan.bench.compare_live import compare_live
    from titan.explain import regressions
    from titan.report.comparison import as_blocks, as_json, verdict_blocks
    from titan.report.document import to_markdown, to_text
    from titan.results.compare import Rules
    from titan.results.quality_compare import compare_with_quality
    from titan.results.read import load_results

    rules = Rules(args.margin, args.alpha, args.metric, args.any_model, loss_margin=args.loss_margin)
    if args.run:
        with exit_on_termination():
            comparison = compare_live(_live_request(args, overrides), rules)
    else:
        comparison = compare_with_quality(load_results(Path(args.a)), load_results(Path(args.b)), rules)
    is_gate = bool(args.fail_on)
    verdict = comparison.verdict(is_gate)
    causes = regressions.of_comparison(comparison, rules.margin)
    if args.json:
        for problem in comparison.problems:
            log.warning(problem)
        print_json(as_json(comparison, verdict) | regressions.as_json(causes))
    else:
        blocks = [*as_blocks(comparison, rules), *regressions.as_blocks(causes), *verdict_blocks(verdict, is_gate)]
        print(to_markdown(blocks) if args.markdown else to_text(blocks), end="")
    return verdict.exit_code


def _live_request(args: argparse.Namespace, overrides: dict[str, Any]) -> "LiveComparison":
    from titan.bench.compare_live import LiveComparison

    a, b = (overrides | parse_overrides([f"--{one}" for one in own or []]) for own in (args.set_a, args.set_b))
    return LiveComparison(
        what=args.run,
        names=(args.a, args.b),
        overrides=(a, b),
        benchmark=args.benchmark,
        config=args.config,
        nproc=args.nproc,
        max_repeats=args.max_repeats,
        timeout_s=args.timeout,
        repository=args.repo,
        build=args.build,
        out=fresh_folder(args.out, "compare"),
    )
