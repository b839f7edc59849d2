"""The control plane's own processes, when a server or a peer fails."""

import errno
import os
import socket
import threading
import time
from contextlib import closing

import psycopg
import pytest
from django.db import InterfaceError, connection
from kombu.exceptions import OperationalError as BrokerError

from scheduling.dispatcher import loop
from scheduling.dispatcher.session import one_session
from scheduling.fleet.broker import WorkerBroker
from scheduling.locks import Lock, try_lock
from scheduling.models import Job
from tests.scheduling.harness import fresh, lines_of
from tests.waiting import wait_until
from workers.messages import WAKE_CHANNEL, Priority


def test_a_dispatcher_that_stalls_loses_its_lock_and_does_no_more(transactional_db, settings):
    settings.DISPATCHER_STALL_SECONDS = 1
    with psycopg.connect(**connection.get_connection_params(), autocommit=True) as rival:

        def rival_gets_the_lock():
            sql = "SELECT pg_try_advisory_lock(%s, 1)"
            return rival.execute(sql, [Lock.MODEL.value]).fetchone()[0]

        with one_session(), try_lock(Lock.MODEL, 1) as ours:
            assert ours
            assert wait_until(rival_gets_the_lock, 30)

            connection.close()  # As Django does after a failed transaction.
            with pytest.raises(InterfaceError, match="lock"):
                Job.objects.count()


def wait(wakes, seconds):
    until = time.monotonic() + seconds
    return loop._wait(wakes, threading.Event(), until=until, soonest=0, for_reports=0)


def test_losing_the_wake_channel_is_no_outage(redis_url):
    broker = WorkerBroker(redis_url)
    with closing(broker.redis.pubsub()) as wakes:
        wait(wakes, 0)
        assert wait_until(lambda: broker.redis.pubsub_numsub(WAKE_CHANNEL)[0][1], 30)
        broker.redis.publish(WAKE_CHANNEL, b"x" * 40 * 2**20)  # Redis hangs up on the reader.

        for _ in range(5):
            wait(wakes, 0.01)

        assert wait_until(lambda: broker.redis.pubsub_numsub(WAKE_CHANNEL)[0][1], 30)


def test_a_notification_is_not_tried_again_when_redis_hangs_up(settings):
    from inferenceflow.celery import app

    calls = []
    with socket.create_server(("127.0.0.1", 0)) as server:

        def hang_up():
            while len(calls) < 50:
                calls.append(server.accept()[0].close())

        threading.Thread(target=hang_up, daemon=True).start()
        broker = app.connection_for_write(f"redis://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(BrokerError):
            app.send_task("scheduling.do_chore", args=[1, False], connection=broker)
    assert len(calls) == 1


def test_prompts_for_a_worker_that_never_returns_leave_redis(harness, customer, settings):
    worker = harness.start_worker()
    harness.submit(customer, 2)
    harness.dispatch()

    lasts = harness.broker.redis.ttl(worker.address.queue_list(Priority.NORMAL))
    assert 0 < lasts <= settings.LEASE_CEILING_SECONDS


def test_a_job_is_not_complete_until_its_results_are_on_the_disk(harness, customer, monkeypatch):
    worker, job = harness.start_worker(), harness.submit(customer, 2)

    def refuse(descriptor):  # A network disk may say that it is full only now.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        harness.run(worker)
    assert fresh(job).status == "finalizing"

    Job.objects.update(retry_at=None)
    harness.run_background_tasks()
    assert len(lines_of(fresh(job).output_file)) == 2
