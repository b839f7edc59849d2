"""The injected faults. Each waits for proof that it took effect, and returns once it is over."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import psutil

from experiments.drill import launch_faults, message_faults, pool_faults, server_faults
from experiments.drill.customers import wait_for_end
from experiments.drill.scenario import Scenario
from experiments.drill.target import HANGS_THE_ENGINE, KILLS_THE_ENGINE, TIMERS, Target
from inferenceflow.stack.process import Process, wait_until
from scheduling.locks import Lock

_FILE_SIZE_LIMIT = 100  # Bytes, so that a write fails half done.


def kill(name: str, scenario: Scenario) -> None:
    scenario.target.stack.kill(name)


def kill_worker(scenario: Scenario) -> None:
    kill(_busy_worker(scenario), scenario)


def kill_beat(scenario: Scenario) -> None:
    kill("beat", scenario)
    _wait_for_sweeps(scenario.target, 1)


def kill_everything(scenario: Scenario) -> None:
    scenario.target.stack.crash()
    scenario.target.up()


def freeze_worker(scenario: Scenario) -> None:
    target, name, lease = scenario.target, _busy_worker(scenario), TIMERS["LEASE_SECONDS"]
    sql = """SELECT 1 FROM scheduling_worker AS worker WHERE name = %s
        AND last_seen_at < now() - make_interval(secs => %s)
        AND NOT EXISTS (SELECT FROM scheduling_lease WHERE worker_id = worker.id)"""
    with _frozen(target.stack.processes[name]):
        target.wait("a frozen worker to lose its leases", lambda: target.query(sql, name, lease))


def freeze_dispatcher(scenario: Scenario) -> None:
    """Stop the dispatcher while it holds the model's lock, until a second one has taken over."""
    target, dispatcher = scenario.target, scenario.target.stack.processes["dispatcher"]
    sql = """SELECT pid FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE locktype = 'advisory' AND classid = %s AND granted AND state LIKE 'idle%%'
        AND state_change < clock_timestamp() - interval '0.2 s'"""

    def freeze_if_it_has_the_lock() -> bool:
        dispatcher.send(signal.SIGSTOP)
        if not (caught := wait_until(lambda: target.query(sql, Lock.MODEL.value), 0.3)):
            dispatcher.send(signal.SIGCONT)
            scenario.reach_mid_run()
        return caught

    target.wait("the dispatcher to hold the lock", freeze_if_it_has_the_lock)
    with _frozen(dispatcher), target.extra("dispatcher-2", dispatcher.command):
        wait_for_end(target, [scenario.submit_probe()])


def flush_redis(scenario: Scenario) -> None:
    with scenario.target.connect_to_redis() as client:
        client.flushall()


def restart(name: str, scenario: Scenario) -> None:
    """Stop a process cleanly, and keep it down for some seconds so that the others notice."""
    with scenario.target.stack.outage(name, orderly=True):
        time.sleep(scenario.rng.uniform(1, 5))


def poison(marker: str, scenario: Scenario) -> None:
    lines = list(scenario.files[0][:6])
    number = scenario.rng.randrange(len(lines))
    lines[number] = replace(lines[number], prompt=f"{lines[number].prompt} {marker}")
    batch = scenario.submit(scenario.customers[0], tuple(lines), poison=lines[number].custom_id)
    wait_for_end(scenario.target, [batch])


def double_dispatcher_and_beat(scenario: Scenario) -> None:
    target, processes = scenario.target, scenario.target.stack.processes
    with (
        target.extra("dispatcher-2", processes["dispatcher"].command),
        target.extra("beat-2", processes["beat"].command),
    ):
        target.wait("two dispatchers", lambda: target.count_dispatchers() == 2)
        scenario.reach_mid_run()
        _wait_for_sweeps(target, 2)


def race_cancel_and_settlement(scenario: Scenario) -> None:
    """Make a cancel and a settlement queue for a job's row lock, then release it to both."""
    target = scenario.target
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND locktype IN ('tuple', 'transactionid')"

    def race() -> bool:
        scenario.reach_mid_run()
        batch = next(iter(scenario.batches_in_mid_run()), None)
        if batch is None:
            return False
        with ThreadPoolExecutor() as pool, target.connect() as database, database.transaction():
            lock = "SELECT FROM scheduling_job WHERE public_id = %s FOR NO KEY UPDATE"
            database.execute(lock, [batch.id])
            if scenario.rng.random() < 0.5:  # Or the cancel would usually queue first.
                wait_until(lambda: target.query(waiting), 5)
            cancelling = pool.submit(batch.customer.cancel, batch)
            raced = wait_until(lambda: len(target.query(waiting)) > 1, 5)
        cancelling.result()
        return raced

    target.wait("a cancel to race the dispatcher", race)


def fill_disk(scenario: Scenario) -> None:
    """Make the control worker's writes fail, through the kernel's limit on file size."""
    target = scenario.target
    control = psutil.Process(target.stack.processes["control"].pid)
    soft, hard = control.rlimit(psutil.RLIMIT_FSIZE)
    sql = "SELECT 1 FROM scheduling_job WHERE status = 'finalizing' AND setbacks > 1"
    for process in [control, *control.children(recursive=True)]:
        process.rlimit(psutil.RLIMIT_FSIZE, (_FILE_SIZE_LIMIT, hard))
    scenario.submit_probe()
    target.wait("the writing of a result file to fail", lambda: target.query(sql))
    for process in [control, *control.children(recursive=True)]:
        process.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))


def _busy_worker(scenario: Scenario) -> str:
    return scenario.rng.choice(scenario.target.wait("a busy worker", scenario.target.busy_workers))


@contextlib.contextmanager
def _frozen(process: Process) -> Iterator[None]:
    process.send(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send(signal.SIGCONT)


def _wait_for_sweeps(target: Target, beats: int) -> None:
    """Wait until that many beats, told apart by their connections, have each sent a sweep."""
    senders = set()
    with target.connect_to_redis() as client, client.monitor() as monitor:

        def all_have_sent() -> bool:
            while monitor.connection.can_read():
                seen = monitor.next_command()
                if seen["command"].startswith("LPUSH") and "scheduling.sweep" in seen["command"]:
                    senders.add(seen["client_port"])
            return len(senders) >= beats

        target.wait(f"a sweep from each of {beats} beats", all_have_sent)


# Slow and quick ones alternate, since each seed takes consecutive ones.
FAULTS: dict[str, Callable[[Scenario], None]] = {
    "kill-everything": kill_everything,
    "kill-web": partial(kill, "web"),
    "kill-dispatcher": partial(kill, "dispatcher"),
    "poison-request": partial(poison, KILLS_THE_ENGINE),
    "kill-postgres": partial(kill, "postgres"),
    "doubled-reports": message_faults.double_reports,
    "frozen-worker": freeze_worker,
    "flush-redis": flush_redis,
    "kill-beat": kill_beat,
    "restart-redis": partial(restart, "redis"),
    "kill-control": partial(kill, "control"),
    "hung-engine": partial(poison, HANGS_THE_ENGINE),
    "kill-worker": kill_worker,
    "lost-reports": message_faults.lose_reports,
    "frozen-dispatcher": freeze_dispatcher,
    "kill-redis": partial(kill, "redis"),
    "cancel-race": race_cancel_and_settlement,
    "full-disk": fill_disk,
    "late-reports": message_faults.delay_reports,
    "two-dispatchers-and-beats": double_dispatcher_and_beat,
    "restart-postgres": partial(restart, "postgres"),
    "kill-autoscale": launch_faults.kill_autoscale,
    "kill-during-swap": pool_faults.kill_during_swap,
    "failed-load": pool_faults.fail_to_load,
    "dead-server": server_faults.kill_server,
}
