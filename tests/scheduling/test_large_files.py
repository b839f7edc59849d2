"""Validation in several processes, and cancelling it."""

import os

import pytest

from scheduling import background
from scheduling.intake import chunks, parallel, preloading, reader, token_counter, validation
from scheduling.jobs.stopping import cancel_job
from scheduling.models import PromptPrefix
from tests.factories import chat_line, jsonl
from tests.scheduling.harness import fresh
from tests.scheduling.test_validation import MALFORMED

GOOD = [chat_line(f"r{n}", "Shared words. " * 20 + str(n), max_tokens=1 + n) for n in range(40)]
TOO_LONG = chat_line("long", "x" * 3000)


@pytest.fixture(autouse=True)
def _small_chunks(settings, monkeypatch):
    settings.LARGE_FILE_BYTES = 100
    monkeypatch.setattr(chunks, "_CHUNK_LINES", 7)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


def stored(job):
    fields = ("line", "custom_id", "body", "rank", "prefix", "token_ids")
    requests = job.requests.order_by("line").values_list(*fields, "shared_prefix__token_ids")
    outcomes = job.outcomes.order_by("pk").values_list("line", "custom_id", "error_code", "body")
    return job.status, job.errors, job.open_worst_case, list(requests), list(outcomes)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    "lines",
    [
        [*GOOD, TOO_LONG],
        [*[chat_line("u", model="unknown")] * 30, *GOOD, *MALFORMED, TOO_LONG, GOOD[0]],
        [*GOOD, *["oops"] * 120],
    ],
)
def test_several_processes_store_what_one_does(harness, customer, monkeypatch, lines, skip):
    alone = harness.submit(customer, lines, skip_invalid_lines=skip)
    monkeypatch.setattr(parallel, "_processes", 3)
    together = harness.submit(customer, lines, skip_invalid_lines=skip)

    assert stored(together) == stored(alone)
    assert together.status == ("in_progress" if skip or len(lines) == 41 else "failed")


def test_other_processes_check_token_ids_without_the_database(harness, customer, monkeypatch):
    monkeypatch.setattr(parallel, "_processes", 2)
    biased = [chat_line(f"b{token}", logit_bias={str(token): 5}) for token in (1, 99_999)]

    job = harness.submit(customer, [*GOOD, *biased])

    assert (job.status, job.total_requests, job.failed_requests) == ("in_progress", 42, 1)


@pytest.mark.parametrize(
    ("bad_lines", "last"), [(99, "too_many_tasks"), (100, "invalid_json_line")]
)
def test_an_error_in_the_file_that_was_read_ahead_keeps_its_place(
    harness, customer, monkeypatch, settings, bad_lines, last
):
    monkeypatch.setattr(parallel, "_processes", 3)
    monkeypatch.setattr(reader, "_precheck", lambda *_: None)
    settings.MAX_FILE_LINES = 110

    job = harness.submit(customer, ["oops"] * bad_lines + GOOD)

    assert (len(job.errors), job.errors[-1]["code"]) == (100, last)


def process_of(_):
    return os.getpid()


def test_work_goes_to_other_processes_and_only_a_few_items_ahead(monkeypatch):
    monkeypatch.setattr(parallel, "_processes", 2)
    items = iter(range(100))

    results = parallel.map_in_order(process_of, items)
    child = next(results)
    results.close()

    assert next(items) == 5
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_only_the_cores_that_the_process_may_use_count(monkeypatch):
    monkeypatch.setattr(parallel, "_processes", 5)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3}, raising=False)

    parallel.use_all_cores()

    assert set(parallel.map_in_order(process_of, iter(range(9)))) == {os.getpid()}


def test_a_cancel_stops_validation_at_the_next_chunk(harness, customer, monkeypatch):
    job, store, calls = (
        harness.submit(customer, jsonl(GOOD), admit=False),
        validation.store_requests,
        [],
    )

    def store_and_cancel(*arguments):
        calls.append(store(*arguments))
        cancel_job(job.pk)

    monkeypatch.setattr(parallel, "_processes", 2)
    monkeypatch.setattr(validation, "_CANCEL_POLL_SECONDS", 0)
    monkeypatch.setattr(validation, "store_requests", store_and_cancel)
    background.run_inline(customer.tenant.pk, large=True)

    job = fresh(job)
    assert (len(calls), job.status, job.errors, job.hold) == (1, "cancelled", [], None)
    assert (job.requests.count(), PromptPrefix.objects.count()) == (0, 0)


def test_the_tokenizer_of_a_running_model_is_preloaded(harness, customer, monkeypatch):
    harness.start_worker()
    preloading.preload_tokenizers()
    monkeypatch.setattr(token_counter, "Tokenizer", None)

    assert harness.submit(customer, GOOD).status == "in_progress"
