import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from inferenceflow.stack.options import CPU_MODEL
from tests.stacks import CommandLine, chat_line, simulated_stack
from tests.system.running import FINAL, Running
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with simulated_stack(tmp_path_factory.mktemp("home"), workers=2) as stack:
        stack.wait_for_all_workers()
        yield stack


@pytest.fixture
def operator(stack, tmp_path):
    with contextlib.closing(CommandLine(stack.home.path, cwd=tmp_path)) as command_line:
        yield command_line


LIMITS = {
    "limited": {"max_tokens": 64},
    "unlimited": {"max_tokens": None},
    # Far above admission's guess, so that those which get in race to grow their holds.
    "long": {"max_tokens": 1500, "ignore_eos": True},
}


@pytest.mark.parametrize("name", LIMITS)
def test_eight_jobs_race_for_a_wallet_that_can_pay_for_three(stack, operator, name):
    lines = [chat_line(f"r{n}", **LIMITS[name]) for n in range(100)]
    trial = Running(stack)
    cost = trial.wait(trial.submit(lines)).inferenceflow["cost_micro_usd"]
    credit = 3 * cost + cost // 2
    key = operator("create_tenant", name, "--credit", f"{credit / 10**6:.6f}").stdout.split()[-1]
    racer = Running(SimpleNamespace(base_url=stack.base_url, api_key=key, env=stack.env))

    def batches():
        return racer.client.batches.list().data

    def waits(batch):
        return "Waiting for credit" in (batch.inferenceflow["waiting_reason"] or "")

    def at_rest():
        wallet = racer.client.get("wallet", cast_to=object)
        assert wallet["available_micro_usd"] >= 0 == wallet["debt_micro_usd"]
        assert wallet["available_micro_usd"] + wallet["held_micro_usd"] <= credit
        # A job may wait only for more than the wallet has.
        [(affordable,)] = racer.query(
            "SELECT count(*) FROM scheduling_job JOIN billing_wallet USING (tenant_id)"
            " WHERE status = 'in_progress' AND credit_needed_micro_usd <= available_micro_usd"
        )
        return not affordable and all(b.status in FINAL or waits(b) for b in batches())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(racer.submit, [lines] * 8))
    assert wait_until(at_rest, 120), batches()
    for batch in filter(waits, batches()):
        racer.client.batches.cancel(batch.id)
    ended = [racer.wait(batch) for batch in batches()]

    spent = sum(batch.inferenceflow["cost_micro_usd"] for batch in ended)
    wallet = racer.client.get("wallet", cast_to=object)
    assert len(ended) == 8
    assert sum(batch.status == "completed" for batch in ended) <= 3
    assert {b.errors.data[0].code for b in ended if b.status == "failed"} <= {"insufficient_credit"}
    assert 0 < cost <= spent <= credit
    if any(batch.status == "cancelled" for batch in ended):
        assert credit - spent < cost / 50  # They waited only once the money was really gone.
    assert (wallet["available_micro_usd"], wallet["held_micro_usd"]) == (credit - spent, 0)
    assert "deadlock" not in stack.processes["postgres"].log.read_text()
    racer.assert_reconciled()


def test_a_confined_host_works_through_a_redis_restart_until_it_is_revoked(stack, operator):
    running = Running(stack)
    url = operator("add_host", "rented").stdout.split()[0].removeprefix("WORKER_REDIS_URL=")
    flags = ("--name", "rented", "--model", CPU_MODEL, "--engine", "simulated")
    worker = operator.start("worker", *flags, WORKER_REDIS_URL=url)
    worker.wait_for("Ready")

    with stack.outage("local-1", orderly=True), stack.outage("local-2", orderly=True):
        assert running.wait(running.submit([chat_line("before")])).status == "completed"
        # Left to itself, Redis may be back between two heartbeats.
        with stack.outage("redis"):
            worker.wait_for("Cannot report to Redis")
        worker.wait_for("Redis accepts reports again")
        assert running.wait(running.submit([chat_line("after")])).status == "completed"

    refusals = worker.stderr.count("Cannot report to Redis")
    assert operator("revoke_host", "rented").code == 0
    assert wait_until(lambda: worker.stderr.count("Cannot report to Redis") > refusals, 60)
