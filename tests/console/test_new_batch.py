"""From an upload to the table with its answers."""

import csv
import io
import json
from datetime import timedelta
from unittest import mock

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db.models import F

from inferenceflow.console import background, retention
from inferenceflow.console.models import Draft, Upload
from scheduling.files.store import delete_file, files_of
from scheduling.models import Job
from tests.console.pages import (
    REVIEWS,
    answer,
    draft,
    run_steps,
    submit,
    table_of,
    text_of,
    token_of,
    upload,
)
from tests.factories import chat_line, jsonl
from tests.scheduling.harness import fresh


def csv_rows(download):
    return list(csv.DictReader(io.StringIO(download.getvalue().decode("utf-8-sig"))))


def test_five_rows_are_tried_before_the_table_is_quoted_and_answered(browser, customer, harness):
    worker, page = harness.start_worker(), upload(browser, customer)
    assert "reviews.csv 8 rows id review 1 Review number 1" in text_of(browser.get(page))

    sample = draft(browser, customer, page, sample="", prompt="Rate:\r\n{review}")
    harness.run_background_tasks()
    answer(harness, worker)
    assert text_of(browser.get(sample)).count("Re Rate: Review number") == 5
    assert Job.objects.values_list("completion_window", "api_key").get() == ("1h", customer.key.pk)

    deadline = draft(browser, customer, page, prompt="Rate:\r\n{review}", column="rating")
    quotes = text_of(browser.get(deadline))
    job = submit(browser, harness, deadline, tier="", window="90m", max_cost="2")
    answer(harness, worker)
    download = table_of(browser, customer, job)

    assert ("Within 1h $" in quotes, "Within 24h $" in quotes) == (True, True)
    assert (job.completion_window, job.max_cost_micro_usd) == ("90m", 2_000_000)
    assert 'filename="reviews.answers.csv"' in download["Content-Disposition"]
    ratings = [row["rating"] for row in csv_rows(download)]
    assert ratings == [f"Re Rate:\nReview number {n}" for n in range(1, 9)]


def test_a_workbook_comes_back_as_one_whose_answers_are_no_formulas(browser, customer, harness):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in (["stars", "review"], [5, "Good"]):
        book.active.append(row)
    book.save(saved)
    page = upload(browser, customer, saved.getvalue(), "reviews.xlsx")
    job = submit(browser, harness, draft(browser, customer, page))
    answer(harness, harness.start_worker(), lambda _: "=1+1")

    sheet = openpyxl.load_workbook(io.BytesIO(table_of(browser, customer, job).getvalue())).active

    cells = [(cell.value, cell.data_type) for cell in sheet[2][:3]]
    assert cells == [(5, "n"), ("Good", "s"), ("=1+1", "s")]


def test_a_schema_gives_typed_columns_in_its_order(browser, customer, harness):
    saved, fields = io.BytesIO(), {"urgent": {"type": "boolean"}, "n": {"type": "integer"}}
    pq.write_table(pa.table({"review": ["Good"]}), saved)
    page = upload(browser, customer, saved.getvalue(), "reviews.parquet")
    schema = json.dumps({"type": "object", "properties": fields})
    job = submit(browser, harness, draft(browser, customer, page, answer="schema", schema=schema))
    answer(harness, harness.start_worker(), lambda _: '{"urgent": true, "n": 3}')

    (row,) = pq.read_table(io.BytesIO(table_of(browser, customer, job).getvalue())).to_pylist()

    assert list(row.items())[:3] == [("review", "Good"), ("urgent", True), ("n", 3)]


def test_a_retrys_table_has_the_answers_of_both_batches(browser, customer, harness):
    job = submit(browser, harness, draft(browser, customer, upload(browser, customer)))
    answer(harness, worker := harness.start_worker(), lambda p: None if "3" in p else "first")
    browser.post(f"/batches/{job}/retry")
    harness.run_background_tasks()
    answer(harness, worker, lambda _: "second")

    rows = csv_rows(table_of(browser, customer, job.retries.get()))

    assert [row["answer"] for row in rows] == ["first"] * 2 + ["second"] + ["first"] * 5
    assert csv_rows(table_of(browser, customer, job))[2]["error"] == "The engine refused."


def test_a_batch_file_is_tried_and_submitted_as_it_is(browser, customer, harness):
    lines = jsonl(chat_line(f"q{n}", f"Question {n}") for n in range(7))
    page = upload(browser, customer, lines, "requests.jsonl")

    draft(browser, customer, page, sample="")
    job = submit(browser, harness, draft(browser, customer, page))
    harness.run_background_tasks()

    assert "7 requests for /v1/chat/completions" in text_of(browser.get(page))
    assert sorted(Job.objects.values_list("total_requests", flat=True)) == [5, 7]
    assert job.input_file == Upload.objects.get().file


@pytest.mark.parametrize(("field", "endpoint"), [("query", "rerank"), ("input", "responses")])
def test_lines_without_a_url_get_the_endpoint_that_fits(browser, customer, model, field, endpoint):
    content = jsonl([{"custom_id": "a", "body": {"model": model.name, field: "Hello"}}])

    page = browser.get(upload(browser, customer, content, "lines.jsonl"))

    assert f"1 request for /v1/{endpoint}" in text_of(page)


def test_each_form_sent_twice_acts_once(browser, customer, harness):
    def twice(page, fields):
        token = token_of(browser.get(page))
        first, second = (browser.post(page, token | fields()).url for _ in range(2))
        run_steps(customer)
        assert first == second
        return first

    prompt = {"model": "tiny", "prompt": "{review}"}
    page = twice("/batches/new", lambda: {"file": SimpleUploadedFile("a.csv", REVIEWS)})
    twice(page, lambda: prompt | {"sample": ""})
    deadline = twice(page, lambda: prompt)
    twice(deadline, lambda: {"tier": "1h"})

    assert (Job.objects.count(), files_of(customer.tenant).count()) == (2, 3)
    assert "You have submitted this before" in browser.get(deadline).text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "Rate: {reveiw}"}, "There is no column 'reveiw'"),
        ({"prompt": "Rate this"}, "must name a column"),
        ({"model": "other"}, "Choose one of the served models"),
        ({"answer": "choices", "choices": "yes"}, "two or more"),
        ({"answer": "schema", "schema": "{type"}, "not valid JSON"),
        ({"max_tokens": "0"}, "Output limit:"),
        ({"prompt": "{review}" * 500}, "the requests take over 20,000 bytes"),
    ],
)
def test_a_bad_prompt_is_explained_and_kept(browser, customer, model, settings, fields, cause):
    settings.MAX_FILE_BYTES = 20_000
    fields = {"model": "tiny", "prompt": "Rate: {review}"} | fields

    page = browser.post(upload(browser, customer), fields)
    run_steps(customer)
    page = browser.get(page.url, follow=True) if page.status_code == 302 else page

    assert cause in text_of(page)
    assert fields["prompt"] in page.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", b"PK\x03\x04 cut short", "a.xlsx cannot be read"),
        ("a.csv", b"id,review\n", "It has no rows"),
        ("a.jsonl", b"%PDF-1.7", "seems to be a PDF"),
    ],
)
def test_a_bad_file_is_explained(browser, customer, name, content, cause):
    assert cause in text_of(browser.get(upload(browser, customer, content, name)))


def test_a_step_that_keeps_failing_ends_with_an_error(browser, customer):
    with mock.patch.dict(background._WORK, {Upload: mock.Mock(side_effect=OSError)}):
        page = upload(browser, customer)
        assert "Reading reviews.csv" in browser.get(page).text
        run_steps(customer)

    assert "The server failed at this file" in browser.get(page).text


def test_what_was_derived_goes_with_its_source(browser, customer, harness):
    page = upload(browser, customer)
    job = submit(browser, harness, draft(browser, customer, page))
    draft(browser, customer, page, prompt="Never submitted: {review}")
    answer(harness, harness.start_worker())
    table_of(browser, customer, job)

    delete_file(customer.tenant, fresh(job).output_file.public_id)
    Draft.objects.update(created_at=F("created_at") - timedelta(days=2))
    retention.purge()

    names = sorted(files_of(customer.tenant).values_list("filename", flat=True))
    assert names == ["reviews.csv", "reviews.csv.requests.jsonl"]
    delete_file(customer.tenant, Upload.objects.get().file.public_id)
    retention.purge()
    assert Upload.objects.count() == Draft.objects.count() == 0
