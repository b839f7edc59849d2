from django.core.management import call_command

from scheduling.fleet.draining import drain, drain_warnings
from scheduling.fleet.hosts import issue_host
from scheduling.models import Job, Worker
from tests.factories import make_model
from workers.messages import WorkerState


def named(*names):
    return Worker.objects.filter(name__in=names)


def test_only_the_last_workers_of_a_model_with_jobs_bring_a_warning(harness, customer):
    make_model("other")
    for name, model in (("a", "tiny"), ("b", "tiny"), ("elsewhere", "other")):
        harness.start_worker(name, model)
    assert drain_warnings(named("a", "b")) == []
    plain, promise = harness.submit(customer, 3), harness.submit(customer, 4, window="1h")
    Job.objects.filter(pk=promise.pk).update(strict=True)

    assert drain_warnings(named("a", "elsewhere")) == []
    [warning] = drain_warnings(named("a", "b"))
    jobs, _, promises = warning.partition("1 promise")
    assert "Without a, b, tiny has no ready worker, and 2 jobs with 7 unanswered requests" in jobs
    assert plain.public_id in jobs
    assert (promise.public_id in promises, plain.public_id in promises) == (True, False)

    drain(named("a"))
    assert drain_warnings(named("a")) == []
    assert len(drain_warnings(named("b"))) == 1


def test_a_worker_of_a_newer_revision_does_not_stand_in(harness, customer):
    harness.start_worker("old")
    harness.submit(customer, 30)
    make_model(context_length=100)
    harness.start_worker("new")

    [warning] = drain_warnings(named("old"))

    assert "an earlier revision of tiny" in warning


def test_a_drained_worker_gets_no_more_leases(harness, customer):
    worker = harness.start_worker()

    drain(named("w1"))
    harness.submit(customer, 3)
    harness.dispatch()

    assert worker.take() == []


def test_revoking_the_last_host_warns(harness, model, customer, capsys):
    issue_host("rented", model)
    harness.start_worker("rented")
    job = harness.submit(customer, 3)

    call_command("revoke_host", "rented")

    assert job.public_id in capsys.readouterr().err


def test_the_last_worker_to_be_signalled_brings_a_warning_to_the_log(harness, customer, caplog):
    first, last = harness.start_worker("a"), harness.start_worker("b")
    job = harness.submit(customer, 3)

    for worker in (first, last, last):
        worker.beat(WorkerState.DRAINING)
        harness.dispatch()

    [warning] = [message for message in caplog.messages if "no ready worker" in message]
    assert warning.startswith("Without b,")
    assert job.public_id in warning


def test_every_idle_worker_of_an_earlier_revision_moves_to_the_current_one(harness, customer):
    first, second = harness.start_worker("first"), harness.start_worker("second")
    current = make_model(context_length=1000).current_revision
    harness.submit(customer, 100)
    for worker in (first, second):
        worker.beat()
        harness.dispatch()
        worker.take()
        assert worker.dismissal.restart
        assert harness.start_worker(worker.address.worker).assignment.model == current.spec
