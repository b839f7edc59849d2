from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
from django.core.files.base import ContentFile
from django.utils import timezone

from billing.models import Posting
from scheduling.files import store
from scheduling.files.retention import purge_jobs
from scheduling.intake.submission import Submission, submit_job
from scheduling.models import Outcome, Request, StoredFile
from tests.factories import CHAT, chat_line, make_customer
from tests.races import overtaken_by
from tests.scheduling.harness import fresh, lines_of


def clean_up(*, days_later=0):
    with mock.patch.object(timezone, "now", return_value=timezone.now() + timedelta(days_later)):
        store.purge_files()
        purge_jobs()


def finished(harness, customer, **options):
    job = harness.submit(customer, [chat_line("a"), chat_line("b", n=0)], **options)
    harness.run(harness.start_worker(f"w{job.pk}"))
    return fresh(job)


def test_after_thirty_days_only_the_totals_and_the_ledger_are_left(harness, customer, settings):
    job, postings = finished(harness, customer), list(Posting.objects.values())

    clean_up(days_later=29.9)
    assert (store.files_of(customer.tenant).count(), Outcome.objects.count()) == (3, 2)
    clean_up(days_later=30.1)

    assert not [path for path in Path(settings.MEDIA_ROOT).rglob("*") if path.is_file()]
    assert (Outcome.objects.count(), Request.objects.count()) == (0, 0)
    assert fresh(job).purged_at
    assert (fresh(job).usage, list(Posting.objects.values())) == (job.usage, postings)


def test_deleting_a_result_file_deletes_its_rows_and_no_others(harness, customer):
    job = finished(harness, customer)
    other = harness.submit(customer, [chat_line("a", n=0)])
    store.delete_file(customer.tenant, job.output_file.public_id)
    store.delete_file(customer.tenant, other.input_file.public_id)

    clean_up()

    assert list(Outcome.objects.values_list("job", flat=True)) == [other.pk]
    assert [line["custom_id"] for line in lines_of(fresh(job).error_file)] == ["b"]


def test_a_shorter_expiry_is_kept_and_a_longer_one_is_cut(harness, customer, settings):
    settings.RETENTION_DAYS = 2
    short = finished(harness, customer, output_expires_after=timedelta(hours=1))
    long = harness.submit(customer, [chat_line("a", n=0)], output_expires_after=timedelta(days=9))

    clean_up(days_later=1)
    assert (bool(fresh(short).purged_at), fresh(long).purged_at) == (True, None)
    clean_up(days_later=3)
    assert fresh(long).purged_at


@pytest.mark.django_db(transaction=True)
def test_a_file_that_expires_during_a_create_keeps_its_bytes_for_that_job():
    customer = make_customer()
    file = store.save_upload(customer.tenant, ContentFile(b"{}"), filename="a")

    with (
        mock.patch("scheduling.notify.request_task"),
        overtaken_by(lambda: clean_up(days_later=31)),
    ):
        submit_job(customer.key, Submission(file.public_id, CHAT, "1h"))

    assert lines_of(StoredFile.objects.get()) == [{}]
