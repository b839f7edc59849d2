"""A batch's lines while it runs, and a new batch of those that got no answer."""

import gzip
import json
from datetime import timedelta

import pytest
from django.db import connection, transaction

from scheduling import bulk
from scheduling.files import results
from scheduling.files.retention import purge_jobs
from scheduling.intake import retrying
from scheduling.models import Job
from tests.api.calls import error_of
from tests.factories import chat_line
from tests.races import overtaken_by
from tests.scheduling.harness import fresh, lines_of

LINES = [chat_line(f"r{n}", max_tokens=10) for n in range(6)]
TABLE = "scheduling_outcome"
TOO_LONG = chat_line("long", "x" * 3000)


@pytest.fixture
def worker(harness):
    return harness.start_worker(slots=16)


def answer(harness, worker, *positions):
    """Answer these of the worker's requests, in this order."""
    harness.dispatch()
    held = sorted(worker.take(), key=lambda request: request.id)
    for position in positions:
        worker.answer(held[position])
    harness.dispatch()


def cancelled(harness, worker, http, customer, lines=LINES, answered=(0, 2), **options):
    job = harness.submit(customer, lines, **options)
    answer(harness, worker, *answered)
    http.post(f"/batches/{job}/cancel")
    harness.run_background_tasks()
    worker.held.clear()
    return fresh(job)


def read_on(http, job, seen, limit=2):
    """Adds to `seen` all that has ended since."""
    while True:
        query = {"limit": limit, "after": seen[-1]["id"] if seen else ""}
        page = http.get(f"/batches/{job}/results", params=query).json()
        seen += page["data"]
        assert page["last_id"] == (page["data"][-1]["id"] if page["data"] else None)
        if not page["has_more"]:
            return [line["custom_id"] for line in seen]


def input_of(http, batch):
    content = http.get(f"/files/{batch['input_file_id']}/content").text
    return [json.loads(line) for line in content.split("\n")[:-1]]


def test_results_come_once_each_in_the_order_of_ending(harness, worker, http, customer):
    job, seen = harness.submit(customer, [*LINES, TOO_LONG], admit=False), []
    assert read_on(http, job, seen) == []

    harness.run_background_tasks()
    answer(harness, worker, 5, 3)
    assert read_on(http, job, seen) == ["long", "r5", "r3"]
    answer(harness, worker, 0)
    assert read_on(http, job, seen) == ["long", "r5", "r3", "r0"]
    http.post(f"/batches/{job}/cancel")
    harness.run_background_tasks()
    read_on(http, job, seen)

    job = fresh(job)
    in_files = lines_of(job.output_file) + lines_of(job.error_file)
    assert sorted(seen, key=str) == sorted(in_files, key=str)


def test_large_answers_make_shorter_pages(harness, worker, http, customer, monkeypatch):
    monkeypatch.setattr(results, "_PAGE_BYTES", 50)
    job = harness.submit(customer, LINES)
    harness.run(worker)

    page = http.get(f"/batches/{job}/results").json()

    assert (len(page["data"]), page["has_more"]) == (2, True)
    assert len(read_on(http, job, [], limit=100)) == len(lines_of(fresh(job).output_file)) == 6


def test_a_page_reads_only_its_own_rows_while_the_statistics_lag(harness, customer):
    jobs = [harness.submit(customer, 1) for _ in range(2)]
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = %s"
    with transaction.atomic(), connection.cursor() as cursor:
        bulk.add_outcomes(
            [bulk.OutcomeRow(job.pk, n, "1", 200, "", "{}") for job in jobs for n in range(1, 5001)]
        )
        cursor.execute(
            "UPDATE pg_class SET reltuples = 1, relpages = 100 WHERE relname = %s", [TABLE]
        )
        before = cursor.execute(read, [TABLE]).fetchone()[0]

        pages = [
            results.finished_lines(job, after=results.line_id(job, line), limit=10)[0]
            for job in jobs
            for line in (1, 5000)
        ]

        assert list(map(len, pages)) == [10, 0, 10, 0]
        assert cursor.execute(read, [TABLE]).fetchone()[0] - before < 100
        transaction.set_rollback(True)


def test_results_refuse_a_foreign_cursor_and_go_with_their_files(harness, worker, http, customer):
    job, other = (harness.submit(customer, LINES) for _ in range(2))
    harness.run(worker)

    for after in (results.line_id(other, 1), results.line_id(job, 10**30), "1"):
        response = http.get(f"/batches/{job}/results", params={"after": after})
        assert error_of(response, 400)["param"] == "after"
    http.delete(f"/files/{fresh(job).output_file}")
    purge_jobs()
    assert error_of(http.get(f"/batches/{job}/results"), 404)["code"] == "results_deleted"


def test_a_retry_runs_and_bills_only_the_unanswered_lines(harness, worker, http, customer):
    odd = chat_line("odd", "Größe \u2028 😀", max_tokens=10)
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in [*LINES, odd, TOO_LONG])
    saved = gzip.compress(text.encode("utf-16"))
    job = cancelled(harness, worker, http, customer, saved, window="1h", metadata={"run": "7"})

    batch = http.post(f"/batches/{job}/retry").json()
    harness.run_background_tasks()
    harness.run(worker)

    retry = Job.objects.get(public_id=batch["id"])
    assert (batch["completion_window"], batch["metadata"]) == ("1h", {"run": "7"})
    assert batch["inferenceflow"]["retry_of"] == job.public_id
    assert input_of(http, batch) == [LINES[1], *LINES[3:], odd, TOO_LONG]
    answered = [line["custom_id"] for each in (job, retry) for line in lines_of(each.output_file)]
    assert sorted(answered) == ["odd", *(line["custom_id"] for line in LINES)]
    assert retry.hold.cost_micro_usd == 3 * retry.input_tokens + 6 * 5 * 10


def test_a_retry_leaves_out_malformed_lines(harness, worker, http, customer):
    lines = [LINES[0], LINES[0], "nonsense", chat_line("x", model="other"), LINES[1]]
    job = cancelled(harness, worker, http, customer, lines, answered=[0], skip_invalid_lines=True)

    assert input_of(http, http.post(f"/batches/{job}/retry").json()) == [LINES[1]]


def test_a_retrys_file_is_kept_no_longer_than_the_original(harness, worker, http, customer):
    job = cancelled(harness, worker, http, customer)
    job.input_file.expires_at = job.input_file.created_at + timedelta(hours=1)
    job.input_file.save()

    batch = http.post(f"/batches/{job}/retry").json()

    copy = http.get(f"/files/{batch['input_file_id']}").json()
    assert copy["expires_at"] - copy["created_at"] == 3600


def test_a_refused_batch_is_retried_whole_on_new_terms(harness, http, customer):
    job = harness.submit(customer, LINES, strict=True)
    terms = {"admission": "best_effort", "completion_window": "2h", "max_cost_usd": 1}

    batch = http.post(f"/batches/{job}/retry", json=terms).json()
    harness.run_background_tasks()

    retry = Job.objects.get(public_id=batch["id"])
    assert (job.status, retry.status, retry.total_requests) == ("failed", "in_progress", 6)
    assert (retry.completion_window, retry.max_cost_micro_usd) == ("2h", 10**6)


def test_a_retry_that_is_sent_again_does_not_pay_again(harness, worker, http, customer):
    job = cancelled(harness, worker, http, customer)
    url, files = f"/batches/{job}/retry", len(http.get("/files").json()["data"])

    rivals = []
    with overtaken_by(lambda: rivals.append(http.post(url).json()["id"])):
        first = retrying.retry_job(customer.key, job, {}).public_id

    assert [*rivals, http.post(url).json()["id"]] == [first, first]
    assert len(http.get("/files").json()["data"]) == files + 1
    refusal = error_of(http.post(url, json={"completion_window": "2h"}), 409)
    assert (refusal["code"], first in refusal["message"]) == ("batch_already_retried", True)

    # One that ended with nothing answered makes way, but not for the SDK's own repeat.
    http.post(f"/batches/{first}/cancel")
    harness.run_background_tasks()
    assert http.post(url, headers={"X-Stainless-Retry-Count": "1"}).json()["id"] == first
    assert http.post(url).json()["id"] != first


def test_a_retry_that_made_way_is_not_retried_beside_its_successor(harness, worker, http, customer):
    url = f"/batches/{cancelled(harness, worker, http, customer)}/retry"
    first = http.post(url).json()["id"]
    http.post(f"/batches/{first}/cancel")
    harness.run_background_tasks()
    second = http.post(url).json()["id"]

    refusal = error_of(http.post(f"/batches/{first}/retry"), 409)

    assert (refusal["code"], second in refusal["message"]) == ("batch_already_retried", True)


def test_a_retry_that_cannot_be_made_says_why(harness, worker, http, customer):
    def refusal(job):
        return error_of(http.post(f"/batches/{job}/retry"), 409)["code"]

    whole = harness.submit(customer, LINES)
    assert refusal(whole) == "batch_not_finished"
    harness.run(worker)
    assert refusal(whole) == "nothing_to_retry"

    job = cancelled(harness, worker, http, customer)
    http.delete(f"/files/{job.input_file}")
    assert refusal(job) == "input_file_deleted"
    http.delete(f"/files/{job.error_file}")
    purge_jobs()
    assert refusal(job) == "results_deleted"
