"""What happens to leases when workers and messages are lost."""

import pytest

from scheduling.jobs.queries import waiting_reasons
from scheduling.models import Lease, Worker
from tests.factories import chat_line, make_customer, make_model
from tests.scheduling.harness import fresh, lines_of
from workers.messages import WorkerState


def test_a_lease_budget_is_the_slots_and_one_refill(harness, customer):
    harness.submit(customer, 100)
    worker = harness.start_worker(slots=8)
    harness.dispatch()

    assert len(worker.take()) == 12


def test_only_a_ready_unpaused_worker_of_the_same_model_gets_leases(harness, customer):
    make_model("other")
    other, paused = harness.start_worker("other", model="other"), harness.start_worker("paused")
    Worker.objects.filter(name="paused").update(paused=True)
    job = harness.submit(customer, 5)
    harness.dispatch()

    assert other.take() == paused.take() == []
    assert "No worker is ready" in waiting_reasons([job])[job.pk]
    harness.start_worker()
    assert waiting_reasons([job]) == {}


def test_a_tenant_stays_within_its_concurrency_limit(harness, customer):
    customer.tenant.max_concurrent_requests = 3
    customer.tenant.save()
    harness.submit(customer, 10)
    harness.submit(customer, 10)
    harness.submit(make_customer("other"), 100)
    worker = harness.start_worker(slots=8)
    harness.dispatch()

    assert len(worker.take()) == 12
    salt = customer.tenant.cache_salt
    assert sum(len(lease.requests) for lease in worker.leases if lease.cache_salt == salt) == 3


def test_a_newcomer_gets_half_however_much_and_however_many_jobs_another_has(harness, customer):
    worker = harness.start_worker()
    jobs = [harness.submit(customer, 60) for _ in range(5)]

    def rounds(count):
        for _ in range(count):
            harness.dispatch()
            worker.answer_all()
        harness.dispatch()
        return sum(fresh(job).answered_requests for job in jobs)

    before = rounds(10)
    newcomer = harness.submit(make_customer("newcomer"), 200)
    during = rounds(12) - before

    assert abs(during - fresh(newcomer).answered_requests) <= 24  # Two lease budgets, of 144.


def test_requests_in_a_heartbeat_are_renewed_up_to_the_ceiling(harness, customer, settings):
    settings.LEASE_CEILING_SECONDS = 100
    harness.submit(customer, 1)
    worker = harness.start_worker()
    epochs = []
    for _ in range(6):
        epochs.append(worker.take()[-1].epoch)
        worker.beat()
        harness.dispatch(after=20)

    assert epochs == [1, 1, 1, 1, 1, 2]


def test_a_lease_that_waits_in_the_queue_is_kept_and_a_lost_one_is_sent_again(harness, customer):
    harness.submit(customer, 1)
    worker = harness.start_worker()
    lease = Lease.objects.get()
    for _ in range(4):
        worker.beat()
        harness.dispatch(after=20)
    assert Lease.objects.get() == lease

    harness.broker.redis.flushall()
    for _ in range(2):
        worker.beat()
        harness.dispatch(after=20)
    assert [request.epoch for request in worker.take()] == [2]


def test_no_lease_expires_while_its_result_waits_in_redis(harness, customer):
    job, worker = harness.submit(customer, 3), harness.start_worker()
    for request in worker.take():
        worker.answer(request)
    harness.dispatch(after=600)

    assert fresh(job).answered_requests == 3


def test_a_frozen_worker_loses_its_work_and_is_told_so_when_it_resumes(harness, customer):
    job, frozen = harness.submit(customer, 4), harness.start_worker("frozen")
    requests = frozen.take()
    harness.dispatch(after=31)
    rescuer = harness.start_worker("rescuer")

    frozen.answer(requests[0])
    frozen.beat(WorkerState.DRAINING)
    harness.run(rescuer)

    frozen.take()
    assert frozen.revoked == [(request.id, request.epoch) for request in requests[1:]]
    answers = [line["response"]["body"] for line in lines_of(fresh(job).output_file)]
    assert answers == [{"answered_by": "rescuer"}] * 4


def test_a_late_heartbeat_requeues_nothing(harness, customer):
    harness.submit(customer, 1)
    worker = harness.start_worker()
    late = worker.heartbeat()
    worker.take()
    worker.beat()
    harness.dispatch()
    worker.send(late)
    harness.dispatch()

    assert [request.epoch for request in worker.take()] == [1]


def test_a_draining_worker_gives_back_only_what_it_never_took(harness, customer):
    job, leaving = harness.submit(customer, 2), harness.start_worker("leaving")
    kept = leaving.take()
    harness.submit(customer, 3)
    harness.dispatch()
    leaving.beat(WorkerState.DRAINING)
    staying = harness.start_worker("staying")

    assert (leaving.take(), len(staying.take())) == (kept, 3)
    leaving.answer_all()
    harness.dispatch()
    assert fresh(job).answered_requests == 2


def test_a_poison_request_fails_alone(harness, customer):
    lines = [chat_line(f"r{n}", "poison" if n == 5 else "fine") for n in range(40)]
    job, bystander = harness.submit(customer, lines), harness.submit(make_customer("other"), 40)

    worker, sizes = harness.start_worker(slots=16), []
    for _ in range(200):
        held = worker.take()
        if any(b"poison" in bytes(request.body) for request in held):
            sizes.append(len(held))
            worker.beat(WorkerState.CRASHED)
            worker = harness.start_worker(slots=16)
        elif worker.answer_all():
            harness.dispatch()
    harness.run_background_tasks()

    assert sizes[0] == 24
    assert sizes[-3:] == [1, 1, 1]
    assert sizes[-4] > 1
    assert (fresh(job).answered_requests, fresh(bystander).answered_requests) == (39, 40)
    (failure,) = lines_of(fresh(job).error_file)
    assert failure["custom_id"] == "r5"
    assert failure["response"]["body"]["error"]["code"] == "engine_crashed"


def test_the_older_of_two_workers_with_one_name_is_dismissed(harness):
    old, _ = harness.start_worker(), harness.start_worker()
    old.beat()
    harness.dispatch()
    old.take()

    assert "--name" in old.dismissal.reason
    assert Worker.objects.get().generation == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "unheard-of"}, "The served models are: tiny"),
        ({"version": 0}, "speaks version 0"),
        ({"revision": "abc"}, "no registered revision"),
    ],
)
def test_a_worker_that_cannot_serve_is_told_why(harness, options, reason):
    assert reason in harness.start_worker(**options).dismissal.reason
    assert not Worker.objects.exists()
