import itertools

import msgspec
import pytest
import redis

from scheduling.fleet import host_limits
from scheduling.fleet.hosts import issue_host, revoke_host
from scheduling.models import Host, Worker, WorkerStart
from tests.factories import make_model
from tests.scheduling.harness import FakeWorker, fresh
from workers import messages
from workers.messages import Address, Priority, Usage, WorkerState

OWN, OTHER = Address("rented", "tiny"), Address("w1", "tiny")


@pytest.fixture
def host(harness, model):
    """A connection as the restricted user."""
    with redis.Redis.from_url(issue_host("rented", model, max_slots=4)) as client:
        yield client
    revoke_host("rented")
    harness.broker.set_host_limits({})


def test_a_host_reaches_its_own_keys_and_nothing_else(host):
    host.lpush(OWN.reports, "x")
    host.brpop([OWN.queue_list(priority) for priority in Priority], 0.01)
    host.publish(messages.WAKE_CHANNEL, "")

    for command in [
        ("BRPOP", OTHER.queue_list(Priority.NORMAL), 1),  # Another's prompts.
        ("BRPOP", Address("rented", "other-model").queue, 1),
        ("LPUSH", OTHER.reports, "x"),
        ("LPUSH", OTHER.queue, "x"),  # A dismissal.
        ("LPUSH", "inferenceflow:control", "x"),  # A task for the control worker.
        ("PUBLISH", "/0.celery.pidbox", "x"),  # Celery's remote shutdown.
        ("LPUSH", OWN.queue_list(Priority.NORMAL), "x"),  # The dispatcher reads this list.
        ("SET", OWN.reports, "x"),  # A key of the wrong type.
        ("PSUBSCRIBE", "*"),
        ("KEYS", "*"),
        ("SELECT", 1),
        ("EVAL", "return 1", 0),
        ("ACL", "USERS"),
        ("CLIENT", "LIST"),
        ("CONFIG", "GET", "*"),
    ]:
        with pytest.raises(redis.exceptions.NoPermissionError):
            host.execute_command(*command)


def test_revoking_cuts_a_live_connection_and_may_be_repeated(host):
    host.ping()

    assert (revoke_host("rented"), revoke_host("rented")) == (True, False)
    with pytest.raises(redis.ConnectionError):
        host.ping()


def test_issuing_again_ends_the_earlier_url(host):
    url = issue_host("rented", make_model("other"))

    assert redis.Redis.from_url(url).ping()
    with pytest.raises(redis.ConnectionError):
        host.ping()


def test_the_dispatcher_makes_redis_agree_with_the_database(harness, host):
    [user] = set(harness.broker.redis.acl_users()) - {"default"}
    harness.broker.redis.acl_deluser(user)  # As a restart does.
    harness.dispatch()
    assert host.ping()

    Host.objects.all().delete()  # As when it is revoked while Redis is unreachable.
    harness.dispatch()
    assert harness.broker.redis.acl_users() == ["default"]


def test_a_host_gets_no_more_work_than_its_slot_limit_allows(harness, host, customer):
    greedy = harness.start_worker("rented", slots=messages.MAX_SLOTS)
    harness.submit(customer, 100)
    harness.dispatch()

    assert greedy.assignment.slots == 4
    assert 0 < len(greedy.take()) <= 8


def test_endless_boots_and_unread_orders_pile_nothing_up(harness, host):
    for _ in range(3 * host_limits.BOOTS_PER_MINUTE):
        FakeWorker(host, OWN).beat()
        harness.dispatch()
    assert WorkerStart.objects.count() == host_limits.BOOTS_PER_MINUTE

    unresponsive = FakeWorker(harness.broker.redis, OTHER)
    for _ in range(30):
        unresponsive.beat()
        harness.dispatch()
    assert harness.broker.redis.llen(OTHER.queue) == 20


def test_a_flood_is_thrown_away_unread_while_the_others_work(harness, host, customer):
    honest, job = harness.start_worker(), harness.submit(customer, 20)
    flood = messages.encode(FakeWorker(host, OWN).heartbeat())
    host.lpush(OWN.reports, *[flood] * (host_limits.FLOOD_REPORTS + 1))

    harness.run(honest)

    assert fresh(job).status == "completed"
    assert not harness.broker.redis.exists(OWN.reports)
    assert not Worker.objects.filter(name="rented").exists()


def test_no_forged_report_spoils_the_pass_for_the_others(harness, host, customer, caplog):
    honest, hostile = harness.start_worker(), harness.start_worker("rented")
    job = harness.submit(customer, 60)
    harness.dispatch()
    theirs, own = honest.take()[0], hostile.take()[0]

    most = 2**31 - 1
    hostile.send(hostile.result(theirs))
    for body in (b'{"a":"\0"}', b'{"a":"\xff"}', b"[]", b'{"a":' * 10**5, b'{"a":"\\ud800"}'):
        hostile.send(hostile.result(own, body=msgspec.Raw(body)))
    hostile.send(b" " * (messages.MAX_REPORT_BYTES + 1))
    hostile.answer(own, usage=Usage(most, most, most, most))
    for state, slots in itertools.product(WorkerState, (0, messages.MAX_SLOTS)):
        changes = {"state": state, "slots": slots, "configured_slots": slots}
        changes["held"] = [(theirs.id, theirs.epoch), (2**63 - 1, most)]
        hostile.send(msgspec.structs.replace(hostile.heartbeat(), **changes))
        harness.dispatch()
    harness.run(honest)

    assert fresh(job).answered_requests == 60
    assert fresh(job).output_tokens == 59 * 10 + 100
    assert honest.revoked == []
    assert not [record for record in caplog.records if record.exc_info]
