"""A batch's page, for batches sent through the API."""

import gzip
import re

import pytest

from inferenceflow.console import retention
from inferenceflow.console.models import PromptPage
from scheduling.files.store import delete_file
from scheduling.models import Job
from tests.console.pages import answer, link, run_steps, text_of, token_of
from tests.factories import chat_line, jsonl
from tests.scheduling.harness import fresh


def questions(count):
    return [chat_line(f"q{n}", f"Question {n}", max_tokens=20) for n in range(count)]


def rows_on(page):
    return re.findall(r"q(\d+) Question \1 (Re Question \1|\w+)", text_of(page))


def walk(browser, job, page, label):
    """The ids on this page and on each that its link with that label leads to."""
    pages = [[int(number) for number, _ in rows_on(page)]]
    while address := link(page, label):
        page = browser.get(f"/batches/{job}{address.partition('#')[0]}")
        pages.append([int(number) for number, _ in rows_on(page)])
    return pages, page


def test_answers_stand_beside_their_prompts_paged_and_filtered(browser, customer, harness):
    job = harness.submit(customer, [*questions(60), "not JSON"], skip_invalid_lines=True)
    answer(harness, harness.start_worker(), lambda p: None if p.endswith("7") else f"Re {p}")

    def filtered(only):
        return browser.get(f"/batches/{job}", {"only": only})

    forwards, last = walk(browser, job, filtered(""), "Next")
    backwards, _ = walk(browser, job, last, "Previous")
    answered, _ = walk(browser, job, filtered("answered"), "Next")
    (code,) = fresh(job).errors_by_code.keys() - {"invalid_json_line"}

    assert forwards == backwards[::-1] == [[*range(25)], [*range(25, 50)], [*range(50, 60)]]
    assert sum(answered, []) == [n for n in range(60) if n % 10 != 7]  # noqa: RUF017
    assert rows_on(filtered(code)) == [(str(n), code) for n in range(7, 60, 10)]
    assert rows_on(filtered("failed")) == rows_on(filtered(code))
    assert "Line 61 not JSON invalid_json_line" in text_of(filtered("failed"))
    assert "No line matches" in filtered("\0").text


@pytest.mark.parametrize(
    "save", [bytes, gzip.compress, lambda data: data.decode().encode("utf-16")]
)
def test_a_large_files_prompts_are_indexed_in_the_background(
    browser, customer, harness, settings, save
):
    settings.LARGE_FILE_BYTES = 500
    job = harness.submit(customer, save(b"\n" * 90 + jsonl(questions(20))))
    harness.run_background_tasks()
    answer(harness, harness.start_worker())

    before = browser.get(f"/batches/{job}")
    run_steps(customer)
    after = browser.get(f"/batches/{job}")

    assert ("Loading" in before.text, "data-live" in before.text) == (True, True)
    assert (len(rows_on(after)), "data-live" in after.text) == (20, False)

    delete_file(customer.tenant, job.input_file.public_id)
    retention.purge()
    assert not PromptPage.objects.exists()
    assert "q0 No longer stored Re Question 0" in text_of(browser.get(f"/batches/{job}"))


def test_a_waiting_batch_says_why_and_is_cancelled_and_retried_once(browser, customer, harness):
    job = harness.submit(customer, questions(3))
    for page in ("/", f"/batches/{job}"):
        assert "No worker is ready for this model" in browser.get(page).text

    assert "Cancel this batch?" in browser.get(f"/batches/{job}/cancel").text
    assert fresh(job).status == "in_progress"
    for _ in range(2):
        page = browser.post(f"/batches/{job}/cancel", follow=True)
        harness.run_background_tasks()
    assert (fresh(job).status, 'role="alert"' in page.text) == ("cancelled", False)
    retries = [browser.post(f"/batches/{job}/retry", token_of(page)).url for _ in range(2)]

    assert retries == [f"/batches/{job.retries.get()}"] * 2
    assert f"/batches/{job}" not in browser.get("/", {"status": "running"}).text


def test_a_counter_offer_is_accepted_with_one_click(browser, customer, harness):
    job = harness.submit(customer, questions(3), window="10s", strict=True)
    Job.objects.update(counter_offer="4m10s")
    page = browser.get(f"/batches/{job}")

    for _ in range(2):
        browser.post(f"/batches/{job}/retry", token_of(page) | {"terms": "counter_offer"})
        harness.run_background_tasks()

    assert "Accept a deadline of 4m10s" in page.text
    assert job.retries.values_list("completion_window", "strict").get() == ("4m10s", True)


def test_a_batch_with_a_bad_line_names_it_and_can_run_without_it(browser, customer, harness):
    job = harness.submit(customer, [*questions(2), "{"])
    page = browser.get(f"/batches/{job}")

    browser.post(f"/batches/{job}/retry", {"terms": "skip_invalid"})
    harness.run_background_tasks()

    assert "Line 3: The line is not valid JSON" in text_of(page)
    assert job.retries.get().open_requests == 2


def test_text_that_no_page_can_hold_breaks_none(browser, customer, harness):
    lines = [chat_line("a\0\ud800", "b\0"), chat_line("c", "d\ud800"), chat_line("e", "f" * 9000)]
    job = harness.submit(customer, lines)
    harness.run(harness.start_worker())  # Its answers have no choices.

    assert "a\ufffd\ufffd b\ufffd" in text_of(browser.get(f"/batches/{job}"))
