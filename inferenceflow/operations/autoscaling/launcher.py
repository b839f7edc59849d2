"""What a launcher must do, and what the ones that run a worker's command have in common."""

import abc
import itertools
import os
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from inferenceflow.stack.services import without_secrets
from scheduling.fleet.hosts import issue_host
from scheduling.fleet.workers import live_workers
from scheduling.forecasting.planning import GUESSED_RENTING_SECONDS
from scheduling.models import Host, Launch, ModelRevision
from scheduling.policy.scaling import MAX_WORKERS

SERVER_KEY_VARIABLE = "SERVER_API_KEY"


class Launcher(abc.ABC):
    """Starts, finds and stops machines. Each method may raise DomainError, and may be repeated
    after a crash, except `start`."""

    name: str
    site = ""  # The only host that can see its launches, if there is one.
    # A guess at the time until a worker's first heartbeat, used until a launch has been measured.
    machine_seconds: float = GUESSED_RENTING_SECONDS
    # How long after an unclear start its machine may still appear.
    grace = timedelta(0)

    @abc.abstractmethod
    def worker_name(self, launch_name: str) -> str: ...

    @abc.abstractmethod
    def start(self, launch: Launch, arguments: Sequence[str]) -> str:
        """Starts a worker with these options of its own. Returns the launcher's id for it."""

    @abc.abstractmethod
    def running(self, launches: Collection[Launch]) -> set[str]:
        """The names of those launches that hold a machine, or wait for one."""

    @abc.abstractmethod
    def stop(self, launch: Launch, *, force: bool) -> None: ...

    @abc.abstractmethod
    def end_reason(self, launch: Launch) -> str:
        """What is known of why a launch is over, or where to read it."""

    def time_running(self, launch: Launch, now: datetime) -> timedelta:
        """How long the launch has had its machine, without any wait in a queue."""
        return now - launch.created_at

    def room(self) -> int:
        """How many more workers its own ceilings allow."""
        return MAX_WORKERS

    def blocker(self, revision: ModelRevision, startup_seconds: float) -> str:
        """Why no worker can be started for the revision now, if there is a reason."""
        return ""


class CommandLauncher(Launcher):
    """A launcher that runs `inferenceflow worker`, as a host with a Redis user of its own."""

    def __init__(self, program: Sequence[str]) -> None:
        self._program = program

    def worker_name(self, launch_name: str) -> str:
        """The first free name. They are reused, so that the list of workers stays short."""
        taken = {*Launch.objects.filter(ended_at=None).values_list("worker_name", flat=True)}
        taken |= {*Host.objects.values_list("name", flat=True)}
        taken |= {*live_workers().values_list("name", flat=True)}
        return next(name for n in itertools.count(1) if (name := f"auto-{n}") not in taken)

    def command(self, launch: Launch, arguments: Sequence[str]) -> list[str]:
        model = launch.revision.served_model
        return [*self._program, "--model", model.name, "--name", launch.worker_name, *arguments]

    def redis_url(self, launch: Launch) -> str:
        return issue_host(launch.worker_name, launch.revision.served_model)


def public_environment() -> dict[str, str]:
    """This process's environment, without the control plane's secrets or any Redis URL."""
    env = without_secrets(os.environ)
    if key := os.environ.get(SERVER_KEY_VARIABLE):  # A worker with `--engine server` needs it.
        env[SERVER_KEY_VARIABLE] = key
    return {name: value for name, value in env.items() if not name.endswith("REDIS_URL")}
