"""Print a batch script that runs qualify, train, verify or machine on every node of a Slurm job."""

import argparse
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence

from titan.cli.arguments import at_least, new_parser
from titan.runtime.slurm import SCRIPT
from titan.spec.errors import InputError


def _matching(pattern: str, wanted: str) -> Callable[[str], str]:
    """Returns an argparse type for text. sbatch splits its lines at spaces, and reads quotes and # in them."""

    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{text!r} should be {wanted}")
        return text

    return checked


_NAME = _matching(r"\w[\w.,@+-]*", "a name of letters, digits and _.,@+-")
_TIME = _matching(
    r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", "MINUTES, HH:MM:SS or DAYS-HH:MM:SS, such as 90, 4:00:00 or 2-00:00:00"
)
_GPUS = _matching(r"\d+|\w[\w.-]*:[1-9]\d*", "a number or TYPE:NUMBER, such as 8 or h100:8")
_FEATURES = _matching(r"[\w.,&|*()\[\]-]+", "features without spaces, such as h100&ib")
_HOSTS = _matching(r"\w[\w.,\[\]-]*", "a list of nodes, such as gpu[07-09],gpu12")
_LOG = _matching(r"[\w./%@+=:,-]+", "a path of letters, digits and _./%@+=:,-")
_IMAGE = _matching(r"[\w./][\w./:@#+-]*", "an image's name or path without spaces, such as ./titan.sqsh")
_MOUNT = r"[\w./@+=-]+(:[\w./@+=-]+){0,2}"
_MOUNTS = _matching(f"{_MOUNT}(,{_MOUNT})*", "SOURCE:TARGET[:FLAGS] with commas between, such as /data:/data:ro")
_PROGRAM = _matching(r"[^\x00-\x1f-][^\x00-\x1f]*", "the name or path of a Python interpreter")

# Each becomes the #SBATCH line of the same name.
_DIRECTIVES = {
    "partition": (_NAME, "NAME", "the partition"),
    "account": (_NAME, "NAME", "the account to charge"),
    "qos": (_NAME, "NAME", "the quality of service"),
    "reservation": (_NAME, "NAME", "a reservation to run in"),
    "time": (_TIME, "TIME", "the time limit of each allocation, such as 4:00:00"),
    "nodes": (at_least(1), "N", "the number of nodes"),
    "gpus-per-node": (_GPUS, "[TYPE:]N", "GPUs on each node (default: 8); 0 on a cluster without GPUs"),
    "constraint": (_FEATURES, "FEATURES", "features that the nodes must have"),
    "exclude": (_HOSTS, "NODES", "nodes to stay away from"),
    "job-name": (_NAME, "NAME", "the job's name (default: titan)"),
    "output": (_LOG, "FILE", "the log, which a requeued job appends to (default: slurm-%%j.out)"),
}
# Each becomes the script's variable of the same name.
_SETTINGS = (
    "python",
    "max_restarts",
    "min_nodes",
    "save_seconds",
    "container",
    "container_mounts",
    "container_runtime",
)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("slurm", __doc__)
    parser.epilog = "titan slurm --time 4:00:00 > titan.slurm && sbatch --nodes 8 titan.slurm train --config job.toml"
    add = parser.add_argument_group("as in sbatch, whose own command line wins").add_argument
    for name, (kind, shown, about) in _DIRECTIVES.items():
        add(f"--{name}", dest=name, type=kind, metavar=shown, help=about)
    add = parser.add_argument_group("long runs").add_argument
    about = "restarts in each allocation, for training with checkpoint.enable (default: 10)"
    add("--max-restarts", type=at_least(0), metavar="N", help=about)
    add("--min-nodes", type=at_least(1), metavar="N", help="training goes on without lost nodes, while N are left")
    about = "stop and save this long before the time limit (default: 300, or a quarter of a limit under 20 minutes)"
    add("--save-seconds", type=at_least(1), metavar="N", help=about)
    add = parser.add_argument_group("software").add_argument
    add("--container", type=_IMAGE, metavar="IMAGE", help="run in this image, which must have titan installed")
    add("--container-mounts", type=_MOUNTS, metavar="SOURCE:TARGET,...", help="mounts besides the working folder")
    add("--container-runtime", choices=("pyxis", "apptainer"), help="what starts the container (default: pyxis)")
    add("--python", type=_PROGRAM, metavar="PATH", help="the nodes' Python (default: this one; python3 in a container)")
    return parser


def _check(args: argparse.Namespace) -> None:
    for name in ("container_mounts", "container_runtime"):
        if getattr(args, name) and not args.container:
            raise InputError(f"--{name.replace('_', '-')} needs an image; add --container IMAGE")
    if args.min_nodes and args.nodes and args.min_nodes > args.nodes:
        raise InputError(f"--min-nodes {args.min_nodes} is more than --nodes {args.nodes}; lower it")
    if args.min_nodes and args.max_restarts == 0:
        raise InputError("--min-nodes needs a restart to go on without a node; raise --max-restarts from 0")


def _script(directives: Mapping[str, object], settings: Mapping[str, object], keeps_allocation: bool) -> str:
    """Returns the packaged script with these values in place of its own."""
    head, first_command, body = SCRIPT.read_text().partition("set -euo pipefail\n")
    for name, value in directives.items():
        head = re.sub(rf"(?m)^#SBATCH --{name}=.*\n", "", head)
        if name != "gpus-per-node" or str(value).strip("0"):  # a cluster without GPUs refuses any request for them
            head += f"#SBATCH --{name}={value}\n"
    if keeps_allocation:
        head += "#SBATCH --no-kill\n"
    for name, value in settings.items():
        before, _, rest = body.partition(f"\n{name}=")
        body = f"{before}\n{name}={shlex.quote(str(value))}\n" + rest.partition("\n")[2]
    return head + first_command + body


def run(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    _check(args)
    if not (args.python or args.container):
        args.python = sys.executable
    given = {name: value for name, value in vars(args).items() if value is not None}
    directives, settings = (
        {name: given[name] for name in names if name in given} for names in (_DIRECTIVES, _SETTINGS)
    )
    print(_script(directives, settings, keeps_allocation=bool(args.min_nodes)), end="")
    return 0
