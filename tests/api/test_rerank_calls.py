"""/v1/rerank and /v1/score as calls that wait."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.single_calls import INPUT, answer_all, let_pass, spent, wait_for_queued
from tests.factories import make_reranker
from tests.scheduling.conftest import TIERS
from workers.messages import Feature


@pytest.mark.parametrize(("path", "query"), [("/rerank", "query"), ("/score", "queries")])
def test_a_call_gets_its_scores_as_json_and_pays_for_its_input(
    customer, harness, http, tmp_path, path, query
):
    name = make_reranker(tmp_path / "reranker", tiers=TIERS).name
    worker = harness.start_worker(model=name, features=[Feature.SCORES])
    body = {"model": name, query: "a", "documents": ["b"], "stream": True}

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.post, path, json=body)
        wait_for_queued()
        assert answer_all(harness, worker, {"id": "score-1"}) == 1

    assert reply.result().json()["id"] == "score-1"
    assert worker.leases[0].endpoint == f"/v1{path}"
    let_pass(harness, minutes=1)
    assert spent(customer) == 3 * INPUT
