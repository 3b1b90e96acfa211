"""The entry point of each rank that `run_on_ranks` starts: `python -m titan.cli.worker FOLDER [WORDS]`."""

import pickle
import sys
from pathlib import Path

from titan.cli.main import run_as_command
from titan.cli.ranks import RESULT_NAME, WORK_NAME, run_reporting
from titan.runtime import torchrun
from titan.spec.files import write_atomically


def _work(folder: Path) -> int:
    result = run_reporting(lambda: pickle.loads((folder / WORK_NAME).read_bytes())())
    # A training run that succeeds writes nothing, so a full TMPDIR cannot fail it.
    if result and torchrun.place().local_rank == 0:
        write_atomically(folder / RESULT_NAME, pickle.dumps(result))
    return 0


if __name__ == "__main__":
    sys.exit(run_as_command(lambda: _work(Path(sys.argv[1])), owns_process=True))
