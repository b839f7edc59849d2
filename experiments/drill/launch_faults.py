"""Kills `autoscale` on each side of a launch: before its process exists, and before it is noted."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psutil
import psycopg

from experiments.drill.customers import wait_for_end
from experiments.drill.errors import DrillError
from experiments.drill.scenario import Scenario
from experiments.drill.target import Target
from inferenceflow.stack.process import Process
from inferenceflow.stack.services import PYTHON

# With so slow a start, no job can wait. The limit leaves room for a double.
_OPTIONS = ("--start-seconds=86400", "--max-workers=3", "--idle-seconds=10", "--interval=1")
_COMMAND = ("env", "AUTOSCALE_ENABLED=true", *PYTHON, "inferenceflow", "autoscale", *_OPTIONS)
_PAUSE = "UPDATE scheduling_worker SET paused = %s WHERE name LIKE %s RETURNING id"
_INTENTS = "SELECT id FROM scheduling_launch WHERE state = 'intended' AND created_at > %s"
_STARTS = """SELECT 1 FROM scheduling_workerstart AS start
    JOIN scheduling_worker AS worker ON worker.id = worker_id
    WHERE name LIKE 'auto-%%' AND start.started_at > %s"""


def kill_autoscale(scenario: Scenario) -> None:
    """With the stack's own workers drained, exactly one launched worker must run the jobs."""
    target, began = scenario.target, scenario.target.now()
    target.query(_PAUSE, True, "local-%")
    probe = scenario.submit_probe()
    with _held_before_a_start(target) as (process, database, _):
        _kill(process, database)
    with _autoscale(target, "--once") as process:
        target.wait("the first intent to be given up", lambda: process.exit_code == 0)
    with _held_before_a_start(target) as (process, database, launch), target.connect() as other:
        other.execute("BEGIN")
        other.execute("SELECT FROM scheduling_launch WHERE id = %s FOR UPDATE", [launch])
        database.execute("ROLLBACK")
        target.wait("the launched worker", lambda: target.query(_STARTS, began))
        _kill(process, other)
    with _autoscale(target):
        found = "SELECT 1 FROM scheduling_launch WHERE id = %s AND state <> 'intended'"
        target.wait("the launch to be found", lambda: target.query(found, launch))
        wait_for_end(target, [probe, scenario.submit_probe()])
        launches = target.query("SELECT 1 FROM scheduling_launch WHERE id >= %s", launch)
        if (len(launches), len(target.query(_STARTS, began))) != (1, 1):
            raise DrillError("A launch was doubled.")
        target.query(_PAUSE, False, "local-%")
        target.query(_PAUSE, True, "auto-%")
        still_open = "SELECT 1 FROM scheduling_launch WHERE ended_at IS NULL"
        target.wait("every launch to end", lambda: not target.query(still_open))
    if _launched_processes(target):
        raise DrillError("A launched worker was left running.")


def _autoscale(target: Target, *options: str) -> contextlib.AbstractContextManager[Process]:
    return target.extra("autoscale", [*_COMMAND, "--engine=simulated", *options])


@contextlib.contextmanager
def _held_before_a_start(target: Target) -> Iterator[tuple[Process, psycopg.Connection[Any], int]]:
    """Runs `autoscale` until it has stored an intent, and waits to add the worker's host."""
    since = target.now()
    with target.connect() as database:
        database.execute("BEGIN; LOCK TABLE scheduling_host IN SHARE MODE")
        with _autoscale(target) as process:
            [launch] = target.wait("an intent", lambda: target.query(_INTENTS, since))
            yield process, database, launch


def _kill(process: Process, blocker: psycopg.Connection[Any]) -> None:
    """Also ends its session, whose waiting statement would otherwise still run."""
    process.kill()
    blocker.execute(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
        " WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
    )


def _launched_processes(target: Target) -> list[psutil.Process]:
    """The processes that write to a launched worker's log."""
    logs = str(target.stack.home.logs / "autoscale")
    every = psutil.process_iter(["open_files"])
    return [
        p for p in every if any(f.path.startswith(f"{logs}/") for f in p.info["open_files"] or ())
    ]
