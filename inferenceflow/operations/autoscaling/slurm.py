"""Launches workers as Slurm jobs, each named after its launch."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from django.utils.dateparse import parse_duration

from billing.errors import DomainError
from inferenceflow.operations.autoscaling.launcher import CommandLauncher, public_environment
from scheduling.models import Launch, ModelRevision

_PROGRAMS = ("sbatch", "squeue", "scancel")
_TIMEOUT_SECONDS = 60
_DRAIN_SECONDS = 60  # Before a job's time limit.
# These put a job on another cluster, or make several jobs of one launch.
_REFUSED_OPTIONS = re.compile(r"-M|-a|--(clusters?|array)(=|$)")


class SlurmLauncher(CommandLauncher):
    name = "slurm"
    grace = timedelta(seconds=30)

    def __init__(self, program: Sequence[str], sbatch_arguments: Sequence[str] = ()) -> None:
        super().__init__(program)
        if refused := next(filter(_REFUSED_OPTIONS.match, sbatch_arguments), None):
            raise DomainError(
                f"--sbatch-args cannot have {refused}: each worker must be one job, on the cluster"
                " that squeue shows here."
            )
        self._sbatch_arguments = sbatch_arguments

    def blocker(self, revision: ModelRevision, startup_seconds: float) -> str:
        missing = [program for program in _PROGRAMS if not shutil.which(program)]
        return f"Slurm's {missing[0]} is not on the PATH." if missing else ""

    def start(self, launch: Launch, arguments: Sequence[str]) -> str:
        # In the script, since other users can read a job's arguments but not its script.
        script = (
            f"#!/bin/sh\nexport WORKER_REDIS_URL={shlex.quote(self.redis_url(launch))}\n"
            f"exec {shlex.join(self.command(launch, arguments))}\n"
        )
        options = [f"--signal=B:TERM@{_DRAIN_SECONDS}", *self._sbatch_arguments]
        options += ["--parsable", "--no-requeue", f"--job-name={launch.name}"]
        printed = _run(["sbatch", *options], script)
        return printed.strip().rpartition("\n")[2].partition(";")[0][:200]

    def running(self, launches: Collection[Launch]) -> set[str]:
        names = ",".join(launch.name for launch in launches)
        return {*_run(["squeue", "--all", "--noheader", "--format=%j", f"--name={names}"]).split()}

    def time_running(self, launch: Launch, now: datetime) -> timedelta:
        used = _run(["squeue", "--all", "--noheader", "--format=%M", f"--name={launch.name}"])
        return parse_duration(used.strip().replace("-", " ")) or timedelta(0)  # As in 1-02:03:04.

    def stop(self, launch: Launch, *, force: bool) -> None:
        _run(["scancel", f"--name={launch.name}"])  # Slurm itself follows SIGTERM with SIGKILL.

    def end_reason(self, launch: Launch) -> str:
        if launch.state == Launch.State.INTENDED:
            return "Slurm shows no job of its name."
        return f"Slurm job {launch.external_id or launch.name} ended: its output says why."


def _run(command: Sequence[str], script: str = "") -> str:
    # A user's default filters could hide a job, which would then be taken for ended.
    hiding = ("SQUEUE_", "SCANCEL_")
    env = {key: value for key, value in public_environment().items() if not key.startswith(hiding)}
    try:
        done = subprocess.run(
            command,
            input=script,
            env=env,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise DomainError(f"Slurm's {command[0]} cannot be run ({error.strerror}).") from error
    except subprocess.TimeoutExpired as error:
        raise DomainError(f"{command[0]} gave no answer in {_TIMEOUT_SECONDS} seconds.") from error
    if done.returncode:
        cause = " ".join(done.stderr.split())[-500:].rstrip(".") or f"code {done.returncode}"
        raise DomainError(f"{command[0]} failed ({cause}).")
    return done.stdout
