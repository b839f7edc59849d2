"""A host's replicas: their names, their claims in Redis, and their confinement."""

import queue
import shlex
import subprocess
import sys

import pytest
import redis
from django.core.management import call_command

from billing.errors import DomainError
from scheduling.fleet.draining import drain
from scheduling.fleet.hosts import issue_host, revoke_host, workers_of_host
from scheduling.fleet.workers import ready_workers
from tests.scheduling.harness import fresh
from tests.waiting import wait_until
from workers import messages, replicas
from workers.engines import SetupError, TemporaryError
from workers.messages import Address


@pytest.fixture
def url(harness, model):
    yield issue_host("many", model, max_slots=4, replicas=2)
    revoke_host("many")
    harness.broker.set_host_limits({})


@pytest.fixture
def take(url, monkeypatch):
    monkeypatch.setattr(replicas, "WAIT_SECONDS", 0)
    claims = {}

    def take(count=2, on_loss=print):
        claim = replicas.Claim(url, "many", count)
        name = claim.take(on_loss=on_loss)
        claims[name] = claim
        return name

    take.claims = claims
    yield take
    for claim in claims.values():
        claim.release()


def test_the_printed_command_runs_twice_at_once_and_both_exit_when_idle(
    harness, url, customer, capsys
):
    call_command("add_host", "many", "--replicas=2", "--engine=simulated")
    variable, _, _, *flags = shlex.split(capsys.readouterr().out)
    flags += ["--exit-when-idle=3", "--redis-url", variable.partition("=")[2]]
    job = harness.submit(customer, 20)
    processes = [subprocess.Popen([sys.executable, "-m", "workers", *flags]) for _ in range(2)]

    try:
        assert wait_until(
            lambda: harness.dispatch() or None not in [p.poll() for p in processes], 60
        )
    finally:
        for process in processes:
            process.kill()

    harness.dispatch()
    assert [process.wait() for process in processes] == [0, 0]
    assert fresh(job).answered_requests == 20
    started = workers_of_host("many").values_list("name", "generation")
    assert sorted(started) == [("many.1", 1), ("many.2", 1)]
    assert not harness.broker.redis.keys(f"{messages.CLAIMS_PREFIX}*")


def test_each_replica_takes_the_first_free_name(take):
    assert (take(), take()) == ("many.1", "many.2")
    with pytest.raises(TemporaryError, match="All 2 replicas of many are running"):
        take()
    with pytest.raises(SetupError, match="does not allow 3 replicas"):
        take(3)

    take.claims["many.1"].release()

    assert take() == "many.1"


def test_a_claim_expires_unless_renewed_and_outlives_a_redis_restart(harness, take):
    server, losses = harness.broker.redis, queue.Queue()
    key = messages.claim_key(take(on_loss=losses.put))
    assert 0 < server.ttl(key) <= replicas.CLAIM_SECONDS

    server.delete(key)
    assert wait_until(lambda: server.exists(key), 30)
    server.set(key, "another's")

    assert "Another replica took the name many.1" in losses.get(timeout=30)
    take.claims["many.1"].release()
    assert server.get(key) == b"another's"


def test_replicas_reach_only_their_own_keys(url):
    with redis.Redis.from_url(url) as client:
        client.lpush(Address("many.2", "tiny").reports, "x")
        for command in [
            ("LPUSH", Address("many.3", "tiny").reports, "x"),
            ("BRPOP", Address("w1", "tiny").queue, 1),
            ("SET", messages.claim_key("other.1"), "x"),
            ("SET", Address("many.1", "tiny").reports, "x"),
            ("DEL", Address("many.1", "tiny").queue),
        ]:
            with pytest.raises(redis.exceptions.NoPermissionError):
                client.execute_command(*command)


def test_a_replica_has_its_hosts_slot_limit_and_inherits_no_pause(harness, url):
    assert harness.start_worker("many.2", slots=100).assignment.slots == 4
    drain(workers_of_host("many"))
    assert not ready_workers().exists()

    harness.start_worker("many.2")

    assert ready_workers().exists()


def test_two_hosts_never_share_a_workers_name(url, model):
    with pytest.raises(DomainError, match=r"many\.2 is a worker of the host many"):
        issue_host("many.2", model)
    with pytest.raises(DomainError, match="cannot name a worker"):
        issue_host("x" * 62, model, replicas=2)


def test_a_second_copy_of_a_plain_host_is_told_of_replicas(harness, model, url):
    issue_host("many", model)
    first = harness.start_worker("many")
    harness.start_worker("many")

    first.beat()
    harness.dispatch()
    first.take()

    assert "add_host many --replicas N" in first.dismissal.reason


def test_a_name_that_the_url_does_not_allow_ends_the_worker(url):
    flags = ["--redis-url", url, "--name=other", "--model=tiny", "--engine=simulated"]

    done = subprocess.run(
        [sys.executable, "-m", "workers", *flags], capture_output=True, text=True, timeout=60
    )

    assert done.returncode == 78
    assert "not for a worker other of tiny" in done.stderr.splitlines()[-1]
