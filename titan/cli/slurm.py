"""Print a batch script that runs qualify, train, verify or machine on every node of a Slurm job, with this Python."""

import shlex
import sys
from collections.abc import Sequence

from titan.cli.arguments import new_parser
from titan.runtime.slurm import SCRIPT


def run(argv: Sequence[str]) -> int:
    parser = new_parser("slurm", __doc__)
    parser.epilog = "titan slurm > titan.slurm && sbatch --nodes 8 titan.slurm qualify --out qualified"
    parser.parse_args(argv)
    print(SCRIPT.read_text().replace(":-python3}", f":-{shlex.quote(sys.executable)}}}"), end="")
    return 0
