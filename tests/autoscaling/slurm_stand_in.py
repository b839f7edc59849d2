"""`sbatch`, `squeue` and `scancel`, by the name that this file is run as. Jobs run here."""

import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

program = Path(sys.argv[0])
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
jobs = program.parent


def is_running(name):
    with (jobs / f"{name}.out").open("a") as output:
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


if program.name == "sbatch":
    if options.get("--partition", "gpu") != "gpu":
        sys.exit("sbatch: error: invalid partition specified")
    name = options["--job-name"]
    (jobs / f"{name}.call").write_text(f"{sys.argv} {dict(os.environ)}")
    with (jobs / f"{name}.out").open("w") as output:
        fcntl.flock(output, fcntl.LOCK_EX)
        job = subprocess.Popen(["sh", "-c", sys.stdin.read()], stdout=output, stderr=output)
    (jobs / f"{name}.pid").write_text(str(job.pid))
    print(f"{job.pid};cluster")
elif options.get("--format") == "%M":
    print(os.environ.get("SLURM_STAND_IN_TIME_USED", "0:00"))
elif program.name == "squeue":
    print(*filter(is_running, options["--name"].split(",")), sep="\n")
elif is_running(name := options["--name"]):
    os.kill(int((jobs / f"{name}.pid").read_text()), signal.SIGTERM)
