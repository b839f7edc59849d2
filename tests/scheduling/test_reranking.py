"""Reranking and scoring, from a file's lines through the simulated engine to the bill."""

import json

import pytest
from django.utils import timezone

from billing.errors import UnavailableError
from inferenceflow.tables.answers import Answer
from scheduling.fleet.workers import ready_workers, status_of
from scheduling.intake.quotes import quote
from scheduling.jobs.queries import waiting_reasons
from scheduling.models import Worker
from scheduling.singles.calls import Call
from scheduling.singles.submission import submit
from tests.factories import CHAT, make_reranker
from tests.scheduling.conftest import TIERS
from tests.scheduling.harness import fresh
from tests.scheduling.test_endpoints import lines_for, measure, run
from workers.engines import RERANK, SCORE
from workers.messages import Feature

SPECIAL = 3
BODY = {"query": "red fox", "documents": ["a hen", "a red fox", "red"]}
TOKENS = 3 * (7 + SPECIAL) + 5 + 9 + 3


@pytest.fixture
def reranker(db, tmp_path):
    return make_reranker(tmp_path / "reranker", tiers=TIERS)


def test_a_rerank_gives_the_best_first_and_bills_the_query_in_every_pair(
    harness, customer, reranker
):
    bodies = {"all": BODY, "best": BODY | {"top_n": 1, "return_documents": False}, "again": BODY}
    job, answers = run(harness, customer, reranker, RERANK, bodies)

    ranks = {key: [each["index"] for each in body["results"]] for key, body in answers.items()}
    assert ranks == {"all": [1, 2, 0], "best": [1], "again": [1, 2, 0]}
    assert {body["usage"]["total_tokens"] for body in answers.values()} == {TOKENS}
    assert len({body["id"] for body in answers.values()}) == 3
    assert (job.hold.cost_micro_usd, job.output_tokens, job.copied_requests) == (3 * TOKENS, 0, 1)
    assert Answer.of({"response": {"body": answers["best"]}}).text == "1.0000  [1] a red fox"


def test_each_of_vllms_spellings_of_a_score_gives_the_same_pairs(harness, customer, reranker):
    names = ["queries documents", "queries items", "text_1 text_2", "data_1 data_2"]
    bodies = {each: dict(zip(each.split(), BODY.values(), strict=True)) for each in names}
    bodies["by position"] = {"queries": ["hen", "hen"], "documents": ["fox", "hen"]}
    bodies["one"] = {"queries": "hen", "documents": "hen"}
    job, answers = run(harness, customer, reranker, SCORE, bodies)

    scores = [[each["score"] for each in answers[key]["data"]] for key in bodies]
    assert scores == [*[[0, 1, 0.5]] * 4, [0, 1], [1]]
    assert job.hold.cost_micro_usd == 4 * TOKENS + 3 * (6 + SPECIAL)
    assert Answer.of({"response": {"body": answers["by position"]}}).text == "0.0\n1.0"


def test_a_rerank_is_quoted_and_held_at_its_exact_cost(harness, customer, reranker):
    job = harness.submit(customer, lines_for(reranker, {"a": BODY}), endpoint=RERANK)

    *_, cheapest = quote(customer.tenant, job.input_file.public_id, RERANK)

    assert cheapest.likely_cost_micro_usd == cheapest.worst_cost_micro_usd == TOKENS
    assert job.hold.held_micro_usd == TOKENS


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"truncate_prompt_tokens": -1}, 100 + 44),
        ({"truncate_prompt_tokens": 20}, 20 + 20),
        ({"max_tokens_per_doc": 57}, 100 + 44),
        ({"max_tokens_per_doc": 5, "max_tokens_per_query": 2}, 10 + 6),
        ({"max_tokens_per_doc": 4096, "truncate_prompt_tokens": -1}, 100 + 44),
    ],
)
def test_only_the_tokens_that_a_limit_keeps_are_counted(reranker, options, tokens):
    counted = measure(
        reranker, RERANK, {"query": "q" * 40, "documents": ["d" * 500, "d"]} | options
    )

    assert counted.worst.input == tokens
    assert json.loads(counted.body).get("max_tokens_per_doc", 0) < 100


def test_a_request_that_cannot_run_is_rejected_with_its_cause(reranker):
    cut = {"truncate_prompt_tokens": 10}
    for endpoint, body, param, cause in [
        (RERANK, BODY | {"documents": ["a", "d" * 91]}, "documents", "documents[1] have 101"),
        (RERANK, BODY | {"documents": []}, "documents", "not valid"),
        (RERANK, BODY | {"documents": [{"text": "a"}]}, "documents[0]", "Expected `str`"),
        (RERANK, BODY | {"documents": ["a"] * 2049}, "documents", "2,048 pairs at most"),
        (RERANK, {"query": "q" * 2**14, "documents": ["a"] * 1025} | cut, "documents", "16 MiB"),
        (RERANK, BODY | {"query": ""}, "query", "empty"),
        (RERANK, BODY | {"top_n": -1}, "top_n", "not valid"),
        (RERANK, BODY | {"priority": -1}, "priority", "not supported"),
        (RERANK, BODY | {"truncate_prompt_tokens": 4}, "truncate_prompt_tokens", "no room"),
        (RERANK, BODY | cut | {"max_tokens_per_doc": 5}, "query", "no room for a document"),
        (RERANK, {"documents": ["a"]}, "query", "required"),
        (SCORE, {"text_1": "a"}, "documents", "required"),
        (SCORE, {"text_1": "a", "items": "b", "text_2": "b"}, "text_2", "mean the same"),
        (SCORE, {"text_1": ["a", "b"], "text_2": ["c"] * 4}, "text_1", "one for each document"),
    ]:
        rejection = measure(reranker, endpoint, body)
        assert (rejection.param, cause in str(rejection)) == (param, True), rejection


def test_only_a_reranker_reranks_and_it_does_nothing_else(harness, customer, model, reranker):
    for served, wrong in [(model, RERANK), (reranker, CHAT)]:
        job = harness.submit(customer, lines_for(served, {"a": BODY}), endpoint=wrong)

        assert (job.status, job.errors[0]["code"]) == ("failed", "unsupported_endpoint")


def test_work_waits_for_a_worker_that_can_rerank_and_says_so(harness, customer, reranker):
    job = harness.submit(customer, lines_for(reranker, {"a": BODY}), endpoint=RERANK)
    released = harness.start_worker("old", reranker.name)
    harness.dispatch()

    assert (released.take(), released.dismissal) == ([], None)
    assert status_of(Worker.objects.get(), timezone.now()) == "outdated"
    assert not ready_workers().exists()
    assert "needs a newer worker" in waiting_reasons([fresh(job)])[job.pk]
    call = Call(api_key=customer.key, endpoint=RERANK, model=reranker.name, body=BODY)
    with pytest.raises(UnavailableError, match="needs a newer worker"):
        submit(call)

    harness.run(harness.start_worker("old", reranker.name, features=[Feature.SCORES]))

    assert (fresh(job).status, fresh(job).answered_requests) == ("completed", 1)
