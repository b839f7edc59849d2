"""Cancelling, expiry, lateness, and retries of background tasks."""

import errno
from datetime import timedelta

import pytest
from django.utils import timezone

from billing.errors import ConflictError
from scheduling import background, tasks
from scheduling.files import results, store
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, StoredFile
from tests.scheduling.harness import fresh, lines_of


def change(job, **fields):
    Job.objects.filter(pk=job.pk).update(**fields)


def test_cancel_bills_finished_lines_only_and_revokes_the_rest(harness, customer):
    job, worker = harness.submit(customer, 20), harness.start_worker()
    first, late, *running = worker.take()
    worker.answer(first)
    harness.dispatch()

    cancel_job(job.pk)
    worker.answer(late)
    worker.beat()
    harness.dispatch()
    harness.run_background_tasks()

    job = fresh(job)
    assert (job.status, job.hold.cost_micro_usd) == ("cancelled", 31)
    assert customer.wallet.held_micro_usd == 0
    assert [line["custom_id"] for line in lines_of(job.output_file)] == ["r0"]
    assert [line["error"]["code"] for line in lines_of(job.error_file)] == ["batch_cancelled"] * 19
    worker.take()
    assert worker.revoked == [(request.id, request.epoch) for request in running]


def test_cancel_during_validation_holds_nothing_and_accounts_for_every_line(harness, customer):
    job = harness.submit(customer, 3, admit=False)
    cancel_job(job.pk)
    harness.run_background_tasks()

    job = fresh(job)
    assert (job.status, job.hold, len(lines_of(job.error_file))) == ("cancelled", None, 3)


def test_a_finished_job_cannot_be_cancelled(harness, customer):
    job = harness.submit(customer, 1)
    harness.run(harness.start_worker())

    with pytest.raises(ConflictError):
        cancel_job(job.pk)


@pytest.mark.parametrize(("window", "hours"), [("10s", 24), ("3d", 72)])
def test_a_job_expires_after_a_day_or_at_its_later_deadline(harness, customer, window, hours):
    job = harness.submit(customer, 1, window=window)

    assert job.expires_at - job.created_at == timedelta(hours=hours)


def test_an_expired_job_delivers_what_it_has_at_the_cheapest_tier(harness, customer):
    job, worker = harness.submit(customer, 3, window="1h"), harness.start_worker()
    worker.answer(worker.take()[0])
    harness.dispatch()
    assert fresh(job).hold.cost_micro_usd == 93

    change(job, deadline_at=timezone.now(), expires_at=timezone.now())
    tasks.sweep()
    harness.run_background_tasks()

    job = fresh(job)
    assert (job.status, job.hold.cost_micro_usd) == ("expired", 31)
    assert job.errors_by_code == {"batch_expired": 2}


@pytest.mark.parametrize(("waited_for_credit", "cost"), [(False, 31), (True, 93)])
def test_a_late_job_is_repriced_unless_it_waited_for_credit(
    harness, customer, waited_for_credit, cost
):
    job = harness.submit(customer, 1, window="1h")
    change(job, deadline_at=timezone.now(), waited_for_credit=waited_for_credit)
    harness.run(harness.start_worker())

    assert customer.wallet.available_micro_usd == 10_000_000 - cost


def test_a_full_disk_delays_the_result_and_loses_nothing(harness, customer, monkeypatch):
    def no_room(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = harness.submit(customer, 3)
    with monkeypatch.context() as patch:
        patch.setattr(results, "write_content", no_room)
        harness.run(harness.start_worker())
    assert fresh(job).status == "finalizing"

    change(job, retry_at=None)
    harness.run_background_tasks()
    assert len(lines_of(fresh(job).output_file)) == 3


def test_a_deleted_input_file_lasts_until_it_has_been_read(harness, customer):
    job = harness.submit(customer, 2, admit=False)
    store.delete_file(customer.tenant, job.input_file.public_id)
    harness.run_background_tasks()
    tasks.sweep()

    assert fresh(job).total_requests == 2
    assert StoredFile.objects.get().storage_name == ""


def test_a_file_that_keeps_breaking_validation_fails_its_job(harness, customer):
    job = harness.submit(customer, 1, admit=False)
    change(job, attempts=background.MAX_VALIDATION_ATTEMPTS)
    harness.run_background_tasks()

    assert fresh(job).errors[0]["code"] == "internal_error"
