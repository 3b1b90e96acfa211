"""`fake_trainer.py FOLDER NAME STEP_S [FATE]`: a rank whose step takes STEP_S of processor time.

After each step it notes in FOLDER/NAME.steps which of the other fake trainers were running.
"""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

folder, name, step_s, fate = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), "".join(sys.argv[4:])
child = subprocess.Popen(["sleep", "600"])
(folder / f"{name}.new").write_text(f"{os.getpid()} {child.pid}")
(folder / f"{name}.new").rename(folder / f"{name}.pids")
ballast = b"x" * 2**26 if fate == "large" else b""


def is_paused(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "TZ"
    except OSError:
        return True


for step in itertools.count(1):
    until = time.process_time() + step_s
    while time.process_time() < until:
        pass
    if fate == f"fails at {step}":
        sys.exit("ValueError: as planned")
    if fate == f"hangs at {step}":
        time.sleep(600)
    others = [path for path in folder.glob("*.pids") if path.stem != name]
    with (folder / f"{name}.steps").open("a") as notes:
        print(sum(not is_paused(pid) for path in others for pid in path.read_text().split()), file=notes)
    os.write(1, b"step %d\nstep %d of something else\n" % (step, step + 1))
