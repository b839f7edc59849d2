"""The slot gate, on a real worker. These are also the contract tests for Celery's internals."""

import asyncio
import base64
import json
from contextlib import contextmanager
from unittest import mock

import redis

from inferenceflow.stack.redis import Redis
from tests.workers.control_plane import SALT, chat, lasting, wait_until
from workers import messages
from workers.consumer import Inbox
from workers.messages import Priority

FOREVER = 10**5


def test_full_worker_leaves_leases_in_the_queue_and_never_exceeds_its_slots(start_worker):
    plane = start_worker("--simulated-speed", "1", "--slots", "3")

    taken = plane.lease(*[lasting(FOREVER)] * 2) + plane.lease(*[lasting(FOREVER)] * 4)
    for _ in range(5):
        plane.lease(lasting(FOREVER))

    assert plane.await_held(*taken).telemetry.running == 3
    assert plane.queued() == 5


def test_higher_priority_is_taken_first(start_worker):
    plane = start_worker("--slots", "1", ready=False)
    order = [Priority.NORMAL, Priority.URGENT, Priority.NORMAL, Priority.PROMISE]
    first_normal, urgent, second_normal, promise = (
        plane.lease(chat(), priority=priority)[0] for priority in order
    )

    plane.assign()

    answered = [result.request_id for result in plane.await_results(4)]
    assert answered == [promise, urgent, first_normal, second_normal]


def test_revocation_passes_a_full_gate_and_frees_the_slot(start_worker):
    plane = start_worker("--simulated-speed", "700", "--slots", "1")
    revoked = plane.lease(lasting(FOREVER), lasting(FOREVER))
    behind = plane.lease(chat())
    plane.await_held(*revoked)

    plane.revoke(*revoked)

    plane.await_results(1)
    assert plane.await_held().telemetry.running == 0
    assert [result.request_id for result in plane.results] == behind


def test_free_slot_does_not_wait_for_a_poll_to_time_out(start_worker):
    """A second's wait for each of these would take minutes."""
    plane = start_worker("--simulated-speed", "7000", "--slots", "1")

    for _ in range(200):
        plane.lease(lasting(2))

    assert len(plane.await_results(200)) == 200


def test_gate_wakes_celery_when_it_opens_and_is_shut_while_a_lease_crosses_threads():
    async def scenario():
        inbox = Inbox(lambda task, order, on_end: None)
        inbox.hub = mock.Mock()
        inbox.set_room(True)
        assert (inbox.is_open(), inbox.hub.call_soon.call_count) == (True, 1)

        inbox.deliver(messages.LEASE_TASK, "{}", on_end=None)
        assert not inbox.is_open()

        await asyncio.sleep(0)
        assert (inbox.is_open(), inbox.hub.call_soon.call_count) == (True, 2)

    asyncio.run(scenario())


def test_paused_worker_hides_no_lease(start_worker):
    """When the gate closes, a BRPOP is already on its way."""
    plane = start_worker("--slots", "1")
    plane.assign(slots=0)
    plane.await_heartbeat(lambda beat: beat.slots == 0)

    plane.lease(chat())
    plane.lease(chat())

    plane.await_heartbeat(lambda beat: len(beat.held) + plane.queued() == 2)
    assert plane.results == []
    plane.assign(slots=1)
    assert len(plane.await_results(2)) == 2


def test_unusable_orders_are_dropped_without_being_logged(start_worker):
    plane = start_worker()

    plane.lease(chat("SECRET"), boot_id="another")
    plane.send(messages.DISMISS_TASK, messages.Dismissal(boot_id="another", reason="Go."))
    plane.send(messages.LEASE_TASK, '{"SECRET": ', Priority.NORMAL)
    plane.send("workers.from_a_later_release", "SECRET")
    ours = plane.lease(chat())

    assert [result.request_id for result in plane.await_results(1)] == ours
    assert plane.log.count("Dropped") == 2
    assert "SECRET" not in plane.log


@contextmanager
def recorded_events(url):
    with redis.Redis.from_url(url) as client, client.pubsub() as subscription:
        subscription.psubscribe("/0.celeryev/*")
        subscription.get_message(timeout=5)
        events = []

        def read():
            while message := subscription.get_message(timeout=0.01):
                events.append(base64.b64decode(json.loads(message["data"])["body"]).decode())
            return "\n".join(events)

        yield read


def test_inspect_and_events_show_a_lease_but_nothing_in_it(start_worker, redis_url):
    with recorded_events(redis_url) as events:
        plane = start_worker("--simulated-speed", "1", "--remote-control")
        node = f"gpu@{plane.address.worker}"
        inspect = plane.celery.control.inspect([node], timeout=10)
        ids = plane.lease(lasting(FOREVER, "SECRET"))
        plane.await_held(*ids)

        (task,) = inspect.active()[node]
        assert task["name"] == messages.LEASE_TASK
        shown = str([task, inspect.query_task(task["id"]), inspect.conf(), inspect.stats()])

        plane.revoke(*ids)
        wait_until(lambda: inspect.active()[node] == [])
        wait_until(lambda: events().count(task["id"]) >= 3 and "task-succeeded" in events())
        for secret in ("SECRET", SALT, plane.boot_id, redis_url):
            assert secret not in shown + events() + plane.log


def confine(client, address):
    queues = " ".join(f"~{address.queue_list(priority)}" for priority in Priority)
    client.execute_command(
        *("ACL", "SETUSER", address.worker, "reset", "on", ">password", "+ping"),
        f"(+brpop {queues})",
        f"(+lpush %W~{address.reports})",
        f"(+publish &/0.celeryev/* &{messages.WAKE_CHANNEL})",
    )


def test_confined_worker_keeps_its_results_through_a_redis_restart(start_worker, tmp_path):
    address = messages.Address("confined", "tiny")
    with Redis(tmp_path, logs=tmp_path) as server, redis.Redis.from_url(server.url) as client:
        confine(client, address)
        url = server.url.replace(f":{server.password}@", "confined:password@")
        flags = ("--simulated-speed", "700", "--slots", "1")
        plane = start_worker(*flags, url=server.url, name="confined", worker_url=url)
        before = plane.lease(lasting(150))
        plane.await_held(*before)
        assert [entry["object"] for entry in client.acl_log() if entry["reason"] == "key"] == []

        server.kill()
        wait_until(lambda: "Cannot report to Redis" in plane.log)
        server.start()
        server.wait_ready()
        confine(client, address)
        after = plane.lease(chat(), priority=Priority.PROMISE)

        assert [result.request_id for result in plane.await_results(2)] == before + after
        plane.await_held(*plane.lease(lasting(FOREVER)))
        plane.revoke(3)
        plane.await_held()


def test_reports_wake_the_dispatcher(start_worker, redis_url):
    with redis.Redis.from_url(redis_url) as client, client.pubsub() as subscription:
        subscription.subscribe(messages.WAKE_CHANNEL)
        subscription.get_message(timeout=5)

        start_worker(ready=False)

        assert subscription.get_message(timeout=5)["type"] == "message"
