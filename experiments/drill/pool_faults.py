"""Faults of a pooled worker, which joins the drill's stack with two models of its own."""

import contextlib
from collections.abc import Iterator

import psutil

from experiments.drill.customers import Batch, wait_for_end
from experiments.drill.errors import DrillError
from experiments.drill.scenario import Scenario
from experiments.drill.target import Target
from inferenceflow.stack.process import Process
from inferenceflow.stack.services import PYTHON

WORKER = "pooled"
FIRST, SECOND = "pooled-first", "pooled-second"
_LOAD_SECONDS = 2
_SPEED = 400  # With two slots, a batch outlasts the time that it takes to order a swap.


def kill_during_swap(scenario: Scenario) -> None:
    """Kill the worker or its child, while one model drains or the next one loads."""
    target, rng = scenario.target, scenario.rng
    with _pooled_worker(target) as worker:
        interrupted = scenario.submit(scenario.prober, scenario.files[0], model=FIRST)
        answered = "SELECT 1 FROM scheduling_job WHERE public_id = %s AND answered_requests > 0"
        target.wait("the first model to answer", lambda: target.query(answered, interrupted.id))
        due = scenario.submit(scenario.prober, scenario.probe, model=SECOND)
        _make_due(target, due)
        states = rng.choice([["draining", "loading"], ["loading"]])
        sql = """SELECT 1 FROM scheduling_pooledworker AS worker
            JOIN scheduling_servedmodel AS model ON model.id = wanted_id
            WHERE model.name = %s AND order_taken = worker.order AND state = ANY(%s)"""
        target.wait("a swap", lambda: target.query(sql, SECOND, states))
        if rng.random() < 0.5 and (children := psutil.Process(worker.pid).children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                children[0].kill()
        else:
            worker.start()  # It kills the running process first.
        wait_for_end(target, [interrupted, due])


def fail_to_load(scenario: Scenario) -> None:
    """The model that is due first does not load, until the worker is started without the fault."""
    target = scenario.target
    with _pooled_worker(target, f"--simulated-fail-to-load={FIRST}"):
        stuck = scenario.submit(scenario.prober, scenario.probe, model=FIRST)
        _make_due(target, stuck)
        sql = "SELECT 1 FROM scheduling_pooledworker WHERE failures ? %s"
        target.wait("a load to fail", lambda: target.query(sql, FIRST))
        wait_for_end(target, [scenario.submit(scenario.prober, scenario.probe, model=SECOND)])
    with _pooled_worker(target):
        wait_for_end(target, [stuck])


@contextlib.contextmanager
def _pooled_worker(target: Target, *options: str) -> Iterator[Process]:
    for model in {FIRST, SECOND} - set(target.query("SELECT name FROM scheduling_servedmodel")):
        registered = target.manage(
            "register_model", str(target.stack.options.model), "--name", model
        )
        if registered.returncode:
            raise DrillError(f"{model} could not be registered: {registered.stderr.strip()}")
    command = [*PYTHON, "workers", f"--name={WORKER}", f"--model={FIRST}", f"--model={SECOND}"]
    command += ["--engine=simulated", f"--simulated-speed={_SPEED}", "--slots=2"]
    command += [f"--simulated-load-seconds={_LOAD_SECONDS}", *options]
    with target.extra(WORKER, command) as worker:
        yield worker


def _make_due(target: Target, batch: Batch) -> None:
    """Moves the batch back in time, to an hour before its deadline. Its rates stay as they are."""
    sql = """UPDATE scheduling_job
        SET created_at = created_at - interval '23 h', deadline_at = deadline_at - interval '23 h'
        WHERE public_id = %s AND status <> 'validating' RETURNING id"""
    target.wait("a batch to be admitted", lambda: target.query(sql, batch.id))
