"""A tenant's small jobs are validated, admitted and finished in groups, each as if alone."""

import gzip

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from billing import ledger
from scheduling import background
from scheduling.files import results
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Event, Job
from tests.factories import chat_line, jsonl, make_customer
from tests.scheduling.harness import fresh, lines_of


def take_turn(customer):
    """Give the tenant one turn in each small queue, and return the number of statements."""
    with CaptureQueriesContext(connection) as statements:
        background.run_inline(customer.tenant.pk, large=False)
    return len(statements)


def answer_all(harness, worker):
    harness.dispatch()
    while worker.answer_all():
        harness.dispatch()


def test_more_jobs_add_only_the_statements_that_store_their_lines(harness, customer):
    worker, counts = harness.start_worker(), {}
    for size in (2, 2, 12):  # The first turn also loads the tokenizer.
        jobs = [harness.submit(customer, 2, admit=False) for _ in range(size)]
        admitting = take_turn(customer)
        answer_all(harness, worker)
        counts[size] = (admitting, take_turn(customer))
        assert {fresh(job).status for job in jobs} == {"completed"}

    assert counts[12][0] - counts[2][0] <= 2 * 10
    assert counts[12][1] == counts[2][1]


def test_each_job_of_a_group_has_its_own_fate(harness, customer, settings):
    settings.LARGE_FILE_BYTES = 10_000
    same = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    files = {
        "plain": [chat_line("b"), chat_line("a")],
        "mixed": [chat_line("a", n=0), chat_line("b")],
        "all rejected": [chat_line("a", n=0)],
        "malformed": [chat_line("a"), "{"],
        "duplicate id": [chat_line("a"), chat_line("a", n=0)],
        "repeat": [chat_line("a", **same), chat_line("b", **same)],
        "cancelled": [chat_line("a")],
        "unpacks large": gzip.compress(jsonl(chat_line(str(n)) for n in range(200))),
    }
    jobs = {name: harness.submit(customer, lines, admit=False) for name, lines in files.items()}
    cancel_job(jobs["cancelled"].pk)

    take_turn(customer)
    answer_all(harness, harness.start_worker())
    take_turn(customer)

    def fate(job):
        files = (job.output_file, job.error_file)
        return job.status, *([line["custom_id"] for line in lines_of(f)] or None for f in files)

    assert {name: fate(fresh(job)) for name, job in jobs.items()} == {
        "plain": ("completed", ["b", "a"], None),
        "mixed": ("completed", ["b"], ["a"]),
        "all rejected": ("completed", None, ["a"]),
        "malformed": ("failed", None, None),
        "duplicate id": ("failed", None, None),
        "repeat": ("completed", ["a", "b"], None),
        "cancelled": ("cancelled", None, ["a"]),
        "unpacks large": ("validating", None, None),
    }
    assert fresh(jobs["repeat"]).copied_requests == 1
    assert (Event.objects.count(), customer.wallet.held_micro_usd) == (7, 0)


def test_credit_goes_to_jobs_in_order_and_a_refusal_stops_no_other(harness, customer):
    cost = harness.submit(customer, 2).hold.held_micro_usd
    poor = make_customer("poor", 2 * cost)
    jobs = [harness.submit(poor, lines, admit=False) for lines in (2, 9, 2, 2)]

    take_turn(poor)

    assert [fresh(job).status for job in jobs] == ["in_progress", "failed"] * 2
    assert fresh(jobs[1]).errors[0]["code"] == "insufficient_credit"
    assert (poor.wallet.available_micro_usd, poor.wallet.held_micro_usd) == (0, 2 * cost)


@pytest.mark.parametrize(
    ("module", "name"), [(background, "read_files"), (ledger, "open_holds"), (results, "_write")]
)
def test_a_job_that_breaks_its_group_then_fails_alone(harness, customer, monkeypatch, module, name):
    jobs = [harness.submit(customer, 1, admit=False) for _ in range(3)]
    real, marks = getattr(module, name), (jobs[0].public_id, jobs[0].input_file.public_id)

    def break_on_the_first(*arguments):
        if any(mark in repr(arguments) for mark in marks):
            raise OSError("unreadable")
        return real(*arguments)

    monkeypatch.setattr(module, name, break_on_the_first)
    worker = harness.start_worker()
    for _ in range(3):
        Job.objects.update(retry_at=None)
        harness.run_background_tasks()
        answer_all(harness, worker)

    assert [fresh(job).status == "completed" for job in jobs] == [False, True, True]


def test_a_turn_takes_no_more_than_one_small_files_worth(harness, customer, settings):
    jobs = [harness.submit(customer, 2, admit=False) for _ in range(3)]
    settings.LARGE_FILE_BYTES = 2 * jobs[0].input_file.size_bytes

    take_turn(customer)

    assert [bool(fresh(job).validated_at) for job in jobs] == [True, True, False]
