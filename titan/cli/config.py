"""`titan config`: checks a config and prints it with every key resolved. It needs no torch, data or network."""

from titan.cli.arguments import at_least, job_parser, parse_job, print_json
from titan.preflight.config import check_offline
from titan.report.config import as_commented_toml


def run(argv: list[str]) -> int:
    parser = job_parser("config", "Check a config and print it with every key resolved. The output loads as a config.")
    parser.add_argument(
        "--world-size", type=at_least(1), metavar="N", help="ranks to check the layout for (default: the least)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of TOML")
    args, config = parse_job(parser, argv)
    config, shape, layout = check_offline(config, args.overrides, args.world_size)
    if args.json:
        print_json(config.model_dump(mode="json"))
    else:
        print(as_commented_toml(config, shape, layout), end="")
    return 0
