"""Which of the control worker's queues a job goes to, and whose turn it is there."""

import gzip
import json
from contextlib import contextmanager

import msgspec
import pytest
from django.db import connections

from inferenceflow.cli.control_worker import celery_workers
from scheduling import notify, tasks
from scheduling.jobs.stopping import cancel_job
from scheduling.locks import Lock
from scheduling.queues import Queue
from tests.factories import chat_line, jsonl, make_customer
from tests.scheduling.harness import fresh, lines_of


@pytest.fixture(autouse=True)
def messages(settings, monkeypatch):
    """The queues that were sent a message, in order."""
    settings.LARGE_FILE_BYTES, sent = 2000, []
    monkeypatch.setattr(notify, "request_task", sent.append)
    return sent


def deliver(messages, *queues):
    while due := [queue for queue in messages if queue in queues]:
        messages.remove(due[0])
        tasks.serve_queue(due[0].value)


@contextmanager
def held_by_another_process(kind, key):
    other = connections.create_connection("default")
    other.cursor().execute("SELECT pg_advisory_lock(%s, %s)", [kind.value, key])
    try:
        yield
    finally:
        other.cursor().execute("SELECT pg_advisory_unlock_all()")
        other.close()


@pytest.mark.parametrize(
    ("members", "queue"),
    [([1], Queue.SMALL_INPUTS), ([50], Queue.LARGE_INPUTS), ([49, 1], Queue.LARGE_INPUTS)],
)
def test_a_gzip_is_judged_by_its_unpacked_size(harness, customer, messages, members, queue):
    packed = b"".join(
        gzip.compress(jsonl(chat_line(f"{member}-{n}") for n in range(count)))
        for member, count in enumerate(members)
    )
    job = harness.submit(customer, packed, admit=False)
    assert messages == [Queue.SMALL_INPUTS]

    deliver(messages, Queue.SMALL_INPUTS)
    assert (fresh(job).status == "validating") == queue.is_large
    deliver(messages, queue)
    assert fresh(job).total_requests == sum(members)


def test_a_damaged_gzip_fails_as_a_small_file(harness, customer, messages):
    job = harness.submit(customer, gzip.compress(jsonl([chat_line("a")]))[:-9], admit=False)
    deliver(messages, Queue.SMALL_INPUTS)

    assert "damaged" in fresh(job).errors[0]["message"]


@pytest.mark.parametrize(("size", "queue"), [(9, Queue.SMALL_RESULTS), (9000, Queue.LARGE_RESULTS)])
def test_results_are_judged_by_their_own_size(harness, customer, messages, size, queue):
    job, worker = harness.submit(customer, 1), harness.start_worker()
    worker.answer(worker.take()[0], body=msgspec.Raw(json.dumps({"text": "x" * size})))
    harness.dispatch()

    deliver(messages, Queue.SMALL_RESULTS)
    assert (fresh(job).status == "finalizing") == queue.is_large
    deliver(messages, queue)
    assert len(lines_of(fresh(job).output_file)) == 1


def test_many_results_go_straight_to_the_large_queue(harness, customer, messages):
    job = harness.submit(customer, 50)
    messages.clear()
    cancel_job(job.pk)

    assert messages == [Queue.LARGE_RESULTS]
    deliver(messages, Queue.LARGE_RESULTS)
    assert len(lines_of(fresh(job).error_file)) == 50


def test_tenants_take_turns_however_many_messages_each_caused(harness, customer, messages):
    other = make_customer("other")
    jobs = [harness.submit(owner, 50, admit=False) for owner in [customer] * 3 + [other] * 2]
    deliver(messages, Queue.LARGE_INPUTS)

    in_order = sorted(map(fresh, jobs), key=lambda job: job.in_progress_at)
    assert [job.tenant.name for job in in_order] == ["other", "acme", "other", "acme", "acme"]


def test_a_tenant_has_one_file_in_progress_and_blocks_nothing_else(harness, customer, messages):
    ending = harness.submit(customer, 50)
    cancel_job(ending.pk)
    sizes = [(customer, 50), (customer, 1), (make_customer("other"), 50)]
    jobs = [harness.submit(owner, lines, admit=False) for owner, lines in sizes]
    with held_by_another_process(Lock.LARGE_INPUTS, customer.tenant.pk):
        deliver(messages, *Queue)

    statuses = [fresh(job).status for job in (ending, *jobs)]
    assert statuses == ["cancelled", "validating", "in_progress", "in_progress"]


@pytest.mark.parametrize("ask_again", [tasks.sweep, lambda: tasks.forward_legacy_task(1, True)])
def test_the_periodic_queue_only_passes_work_on(harness, customer, messages, ask_again):
    job = harness.submit(customer, 50, admit=False)
    messages.clear()

    ask_again()
    assert fresh(job).status == "validating"
    deliver(messages, Queue.LARGE_INPUTS)
    assert fresh(job).status == "in_progress"


def test_a_large_file_that_is_cancelled_while_it_waits_is_never_read(harness, customer):
    job = harness.submit(customer, 50, admit=False)
    cancel_job(job.pk)
    with held_by_another_process(Lock.VALIDATION, job.pk):
        tasks.sweep()
    assert fresh(job).status == "cancelling"

    tasks.sweep()
    assert (fresh(job).status, fresh(job).total_requests) == ("cancelled", 0)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_every_queue_has_workers_of_its_own(settings, concurrency):
    settings.CONTROL_CONCURRENCY = concurrency

    served = {worker.queue for worker in celery_workers()}
    assert served == {"inferenceflow:control", *(queue.celery_name for queue in Queue)}
