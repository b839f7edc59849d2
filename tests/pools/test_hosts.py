"""Confined hosts in a pool."""

import shlex

import pytest
import redis
from django.core.management import call_command

from scheduling.fleet.hosts import revoke_host
from scheduling.models import Worker
from tests.factories import make_model
from tests.pools.conftest import FakePooledWorker, lines
from workers import pool_messages
from workers.messages import Address


@pytest.fixture
def add_host(harness, pooled, capsys):
    def add(words):
        call_command("add_host", "rented", *words.split())
        url, *command = shlex.split(capsys.readouterr().out)
        return redis.Redis.from_url(url.partition("=")[2]), " ".join(command)

    yield add
    revoke_host("rented")
    harness.broker.set_host_limits({})


def test_a_pooled_host_reaches_the_keys_of_its_own_models_only(add_host):
    make_model("third")
    host, command = add_host("--model tiny --model other")

    assert command.endswith("--name rented --pool --model tiny --model other")
    host.brpop([pool_messages.orders_key("rented"), Address("rented", "other").queue], 0.01)
    for forbidden in [
        ("BRPOP", Address("rented", "third").queue, 1),
        ("BRPOP", pool_messages.orders_key("p1"), 1),
        ("LPUSH", pool_messages.orders_key("rented"), "x"),
        ("LPUSH", pool_messages.reports_key("p1"), "x"),
    ]:
        with pytest.raises(redis.exceptions.NoPermissionError):
            host.execute_command(*forbidden)


def test_a_host_of_one_model_cannot_join_a_pool(add_host):
    host, _ = add_host("--model tiny")

    with pytest.raises(redis.exceptions.NoPermissionError):
        host.lpush(pool_messages.reports_key("rented"), "x")


def test_a_host_that_offers_more_than_its_models_is_refused(harness, add_host):
    host, _ = add_host("--pool --model tiny")

    greedy = FakePooledWorker(harness, "rented", redis=host)
    greedy.take()

    assert "rented may load only tiny" in greedy.refusal.reason


def test_the_limit_on_slots_holds_for_each_of_a_hosts_models(harness, customer, add_host, pooled):
    host, command = add_host("--pool --max-slots 3 --replicas 2")
    pooled.beat(pool_messages.PoolState.STOPPED)
    replica = FakePooledWorker(harness, "rented.2", redis=host)
    harness.submit(customer, lines(1, "tiny"))

    assert "--pool --model other --model tiny --replicas 2" in command
    assert replica.obey() == "tiny"
    assert Worker.objects.get(name="rented.2").slots == 3
