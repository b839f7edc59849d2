"""A cross-encoder on real vLLM, started with nothing but its name."""

import json
import subprocess
import sys

import pytest

from tests.system.running import running_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(900)]

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
PASSAGES = [
    "The central bank raised interest rates.",
    "Berlin is well known for its museums.",
    "Berlin has a population of 3,520,031 registered inhabitants.",
]
BODY = {"query": QUERY, "documents": PASSAGES}
LONG = {"query": QUERY, "documents": ["Unbelievably wordy, façade 猫. " * 200, "Short."]}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("vllm"), MODEL) as running:
        yield running


def run(running, endpoint, bodies):
    """The answers, the errors, and the tokens that were counted for each line before it ran."""
    lines = [
        json.dumps({"custom_id": key, "body": {"model": MODEL} | body}) + "\n"
        for key, body in bodies.items()
    ]
    with running.workers_paused():
        batch = running.wait(running.submit(lines, endpoint), lambda b: b.status != "validating")
        rows = running.query("SELECT custom_id, input_tokens FROM scheduling_request")
    batch = running.wait(batch)
    running.assert_billed_for_its_answers(batch)
    counted = {json.loads(key): tokens for key, tokens in rows}
    return running.bodies(batch.output_file_id), running.bodies(batch.error_file_id), counted


def test_the_relevant_passage_ranks_first_and_our_count_is_the_engines(running):
    bodies = {
        "plain": BODY,
        "best": BODY | {"top_n": 1},
        "one": {"query": QUERY, "documents": "A [SEP] in a text, and\ta tab."},
        "many": {"query": QUERY, "documents": [f"Passage {n}." for n in range(200)]},
        "full": {"query": "word", "documents": ["word " * 508]},
        "cut": LONG | {"truncate_prompt_tokens": -1},
        "cut-short": LONG | {"truncate_prompt_tokens": 9},
        "each-cut": LONG | {"max_tokens_per_doc": 50, "max_tokens_per_query": 4},
        "all-cut": LONG | {"max_tokens_per_doc": 4096, "truncate_prompt_tokens": -1},
        "empty": {"query": QUERY, "documents": [""]},
        "too-long": {"query": "word", "documents": ["word " * 509]},
    }
    answers, errors, counted = run(running, "/v1/rerank", bodies)

    assert [each["index"] for each in answers["plain"]["results"]] == [2, 1, 0]
    assert [each["document"]["text"] for each in answers["best"]["results"]] == [PASSAGES[2]]
    used = {key: body["usage"]["prompt_tokens"] for key, body in answers.items()}
    assert counted.pop("empty") - used.pop("empty") in (0, 1)  # It may get no closing token.
    assert used == counted
    assert used["full"] == 512
    assert {key: body["error"]["code"] for key, body in errors.items()} == {
        "too-long": "context_length_exceeded"
    }


def test_scores_come_in_the_inputs_order_and_equal_a_calls_ranking(running):
    bodies = {
        "one-query": {"text_1": QUERY, "text_2": PASSAGES},
        "by-position": {"queries": ["What did the bank do?", QUERY], "items": PASSAGES[:1] * 2},
    }
    answers, _, counted = run(running, "/v1/score", bodies)
    ranked = running.client.post("/rerank", body={"model": MODEL} | BODY, cast_to=object)

    scores = {key: [each["score"] for each in body["data"]] for key, body in answers.items()}
    by_index = {each["index"]: each["relevance_score"] for each in ranked["results"]}
    assert scores["one-query"] == pytest.approx([by_index[n] for n in range(3)], abs=1e-3)
    assert scores["by-position"][0] > scores["by-position"][1]
    assert counted == {key: body["usage"]["total_tokens"] for key, body in answers.items()}
    assert ranked["usage"]["total_tokens"] == counted["one-query"]


def test_a_reranker_can_be_calibrated(running):
    command = [sys.executable, "-m", "inferenceflow", "calibrate", "--seconds", "16"]
    printed = subprocess.check_output(command, env=running.stack.env, text=True)

    assert "is calibrated" in printed
