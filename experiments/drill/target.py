"""The drill's target: a temporary stack, with an operator's access to it."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import psycopg
import redis

from experiments import tiny_model
from experiments.drill import unfenced
from experiments.drill.errors import DrillError
from inferenceflow.stack.options import StackOptions
from inferenceflow.stack.ports import free_port
from inferenceflow.stack.process import Process
from inferenceflow.stack.scratch import scratch_options
from inferenceflow.stack.services import PYTHON
from inferenceflow.stack.stack import Stack
from workers.messages import WAKE_CHANNEL

T = TypeVar("T")

KILLS_THE_ENGINE = "[poison]"
HANGS_THE_ENGINE = "[tar]"
WORKERS = 3
TIMEOUT_SECONDS = 150
# Far shorter than the defaults, so that a drill does not spend its time waiting for timers.
TIMERS = {"LEASE_SECONDS": 4, "WORKER_SILENT_SECONDS": 3, "DISPATCHER_STALL_SECONDS": 4}
TIMERS |= {"UNSENT_ANSWER_SECONDS": 15}
HANG_SECONDS = 2


class Target:
    def __init__(self, folder: Path, *, fenced: bool, stop: Event) -> None:
        self._home = folder / "home"
        self._fenced = fenced
        self._stop = stop
        self._database: psycopg.Connection[Any] | None = None
        env = {name: str(seconds) for name, seconds in TIMERS.items()}
        options = StackOptions(
            port=free_port(),
            model=str(tiny_model.write_tiny_model(folder / tiny_model.NAME)),
            workers=WORKERS,
            engine="simulated",
            simulated_speed=240,  # With these slots, a request takes most of a second.
            slots=4,
            worker_args=(
                f"--simulated-die-on={KILLS_THE_ENGINE}",
                f"--simulated-hang-on={HANGS_THE_ENGINE}",
                f"--hang-seconds={HANG_SECONDS}",
            ),
            env=env | {"CONTROL_CONCURRENCY": "2", "INFERENCEFLOW_DRILL": "true"},
        )
        self.stack = Stack(self._home, scratch_options(options))

    def up(self) -> None:
        """Start the stack as `inferenceflow up` does, in the same home each time."""
        self.stack = Stack(self._home, self.stack.options)
        self.stack.start()
        if not self._fenced:
            dispatcher = self.stack.processes["dispatcher"]
            dispatcher.command = [*PYTHON, unfenced.__name__]
            self.stack.kill(dispatcher.name)
            self.wait("fencing to be off", lambda: unfenced.READY in dispatcher.log.read_text())

    def close(self) -> None:
        if self._database:
            self._database.close()
        self.stack.stop()

    def wait(self, what: str, condition: Callable[[], T | None]) -> T:
        """Poll for the condition's first true value. A server that is down counts as false."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(psycopg.OperationalError, redis.ConnectionError):
                if value := condition():
                    return value
            if self._stop.wait(0.1):
                raise DrillError("The drill was stopped.")
        raise DrillError(f"Timed out after {TIMEOUT_SECONDS} s waiting for {what}.")

    def connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(self.stack.env["DATABASE_URL"], autocommit=True, connect_timeout=5)

    def query(self, sql: str, *values: object) -> list[Any]:
        """Run SQL and return its rows, or plain values if there is one column."""
        if self._database is None or self._database.closed:
            self._database = self.connect()
        rows = self._database.execute(sql, values).fetchall()
        return [row[0] if len(row) == 1 else row for row in rows]

    def connect_to_redis(self) -> redis.Redis:
        return redis.Redis.from_url(self.stack.env["REDIS_URL"], socket_timeout=TIMEOUT_SECONDS)

    def manage(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*PYTHON, "inferenceflow", *arguments]
        return subprocess.run(command, env=self.stack.env, capture_output=True, text=True)

    @contextlib.contextmanager
    def extra(self, name: str, command: Sequence[str | Path]) -> Iterator[Process]:
        """Run one more process beside the stack's own, for the length of the block."""
        folder = self._home / name
        folder.mkdir(exist_ok=True)
        with Process(
            name, command, logs=self.stack.home.logs, env=self.stack.env, cwd=folder
        ) as process:
            yield process

    def now(self) -> Any:
        return self.wait("the database", lambda: self.query("SELECT clock_timestamp()"))[0]

    def requests_in_flight(self) -> list[int]:
        return self.query("SELECT id FROM scheduling_request WHERE lease_id IS NOT NULL")

    def have_ended(self, request_ids: list[int]) -> bool:
        return not self.query("SELECT 1 FROM scheduling_request WHERE id = ANY(%s)", request_ids)

    def busy_workers(self) -> list[str]:
        sql = """SELECT DISTINCT name FROM scheduling_worker
            JOIN scheduling_lease ON worker_id = scheduling_worker.id ORDER BY name"""
        return self.query(sql)

    def wait_for_workers(self) -> None:
        """Wait until every worker has sent a new heartbeat and is ready."""
        since = self.now()
        sql = "SELECT 1 FROM scheduling_worker WHERE state = 'ready' AND last_seen_at > %s"
        self.wait("every worker", lambda: len(self.query(sql, since)) >= WORKERS)

    def count_dispatchers(self) -> int:
        with self.connect_to_redis() as client:
            return int(client.pubsub_numsub(WAKE_CHANNEL)[0][1])
