import json

import pytest

from tests.factories import chat_line
from tests.scheduling.harness import fresh, lines_of

MALFORMED = [
    chat_line("a"),
    "{not json",
    chat_line("a"),
    {**chat_line("b"), "url": "/v1/completions"},
    chat_line("c", model="other"),
    {**chat_line("d"), "method": "GET"},
    {"body": {"model": "tiny"}},
    {"custom_id": "e", "body": []},
    chat_line("f"),
]
ERRORS = [
    (2, "invalid_json_line"),
    (3, "duplicate_custom_id"),
    (4, "url_mismatch"),
    (5, "model_mismatch"),
    (6, "invalid_request"),
    (7, "invalid_request"),
    (8, "invalid_request"),
]


def completion_line(prompt, **body):
    return {"custom_id": "a", "body": {"model": "tiny", "prompt": prompt, **body}}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}


def test_a_malformed_file_fails_with_each_error_and_costs_nothing(harness, customer):
    job = harness.submit(customer, MALFORMED)

    assert [(error["line"], error["code"]) for error in job.errors] == ERRORS
    assert (job.status, job.hold, job.requests.count()) == ("failed", None, 0)


def test_only_the_first_hundred_errors_are_listed(harness, customer):
    job = harness.submit(customer, [chat_line("a"), "oops"] * 150)

    assert [error["line"] for error in job.errors] == list(range(2, 102))


def test_skipped_lines_go_to_the_error_file_and_the_rest_run(harness, customer):
    job = harness.submit(customer, MALFORMED, skip_invalid_lines=True)
    harness.run(harness.start_worker())

    job = fresh(job)
    assert [line["custom_id"] for line in lines_of(job.output_file)] == ["a", "f"]
    errors = [line["error"] for line in lines_of(job.error_file)]
    assert [(error["line"], error["code"]) for error in errors] == ERRORS
    assert (job.total_requests, job.failed_requests) == (9, 7)


@pytest.mark.parametrize("skip", [False, True])
def test_an_unknown_model_lists_the_known_ones(harness, customer, skip):
    job = harness.submit(customer, [chat_line("a", model="gpt\0")], skip_invalid_lines=skip)

    assert (job.status, job.errors[0]["code"]) == ("failed", "model_not_found")
    assert "tiny" in job.errors[0]["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"text": "x" * 2048}, "messages"),
        ({"text": "x" * 100_000}, "messages"),
        ({"max_tokens": 2048}, "messages"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"temperature": "warm"}, "temperature"),
        ({"n": 129}, "n"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        ({"text": [{"type": "image_url", "image_url": {"url": "x"}}]}, "messages[0].content"),
        ({"text": "cut \ud83d"}, None),
        ({"response_format": schema({"$ref": "file:///schema.json"})}, "response_format"),
        ({"response_format": schema(json.loads('{"a":' * 70 + "1" + "}" * 70))}, "response_format"),
        ({"response_format": schema({"const": "x" * 300_000})}, "response_format"),
        ({"priority": -1}, "priority"),
        ({"request_id": "x"}, "request_id"),
        ({"cache_salt": "x"}, "cache_salt"),
        ({"chat_template": "x"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
    ],
)
def test_a_request_that_cannot_run_fails_alone_for_free(harness, customer, body, param):
    job = harness.submit(customer, [chat_line("good"), chat_line("bad", **body)])
    harness.run(harness.start_worker())

    job = fresh(job)
    (line,) = lines_of(job.error_file)
    assert (line["custom_id"], line["response"]["status_code"]) == ("bad", 400)
    assert line["response"]["body"]["error"]["param"] == param
    assert (job.status, job.hold.cost_micro_usd) == ("completed", 31)


def test_a_batch_whose_every_line_is_rejected_completes(harness, customer):
    job = harness.submit(customer, [chat_line("a", n=0)])

    assert (job.status, job.failed_requests, job.output_file) == ("completed", 1, None)


def test_the_engine_gets_only_listed_fields_and_an_output_limit(harness, customer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts, "audio": {"id": "x"}}]
    line = chat_line("a", messages=messages, user="me", stream=True, seed=None, temperature=0)
    harness.submit(customer, [line])
    (request,) = harness.start_worker().take()

    assert json.loads(bytes(request.body)) == {
        "messages": [{"role": "system", "content": "a\nb"}],
        "temperature": 0,
        "max_tokens": 512,
    }
    assert request.input_tokens == len("system:a\nb\n")


@pytest.mark.parametrize(
    ("line", "worst"),
    [
        (completion_line("abc", max_tokens=5, n=3), (3, 15)),
        (completion_line(["abc", "de"], max_tokens=5, n=2), (5, 20)),
        (completion_line([1, 2, 3, 4], max_tokens=5), (4, 5)),
        (completion_line([[1, 2], [3]], max_tokens=5), (3, 10)),
        (completion_line("x" * 2000), (2000, 48)),
    ],
)
def test_a_worst_case_counts_every_prompt_and_choice(harness, customer, line, worst):
    job = harness.submit(customer, [line], endpoint="/v1/completions")

    assert (job.open_input_tokens, job.open_output_limit) == worst


def test_any_string_survives_as_a_custom_id(harness, customer):
    ids = ["nul\0", "line\u2028break", "😀", 'quote"\\', "tab\t"]
    job = harness.submit(customer, [chat_line(custom_id, custom_id) for custom_id in ids])
    harness.run(harness.start_worker())

    assert [line["custom_id"] for line in lines_of(fresh(job).output_file)] == ids
