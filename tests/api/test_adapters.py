"""An adapter, as customers and the operator see it."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from billing.pricing import Price
from scheduling.catalog.served_models import register_model
from scheduling.jobs.queries import NO_WORKER_FOR_ADAPTER
from tests.adapters import write_adapter
from tests.api import single_calls
from tests.api.single_calls import CHAT, INPUT, OUTPUT
from tests.factories import chat_line
from workers.messages import Feature, Telemetry


@pytest.fixture
def tuned(customer, model, tmp_path):
    tiers = {timedelta(hours=1): Price(7_000_000, 9_000_000)}
    return register_model(write_adapter(tmp_path / "tuned"), tiers=tiers)


def test_a_call_needs_a_worker_that_takes_the_adapter_and_pays_its_rate(
    customer, harness, http, tuned
):
    body = CHAT | {"model": "tuned"}
    harness.start_worker()
    refused = http.post("/chat/completions", json=body)
    assert (refused.status_code, refused.json()["error"]["message"]) == (503, NO_WORKER_FOR_ADAPTER)

    worker = harness.start_worker(features=[Feature.ADAPTERS], telemetry=Telemetry(adapter_rank=16))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.post, "/chat/completions", json=body)
        single_calls.wait_for_queued()
        single_calls.answer_all(harness, worker, single_calls.completion())

    assert (reply.result().status_code, worker.leases[0].adapter.name) == (200, "tuned")
    single_calls.let_pass(harness, minutes=1)
    assert single_calls.spent(customer) == 7 * INPUT + 9 * OUTPUT


def test_the_api_and_the_admin_name_the_adapter(customer, harness, sdk, tuned, admin_client):
    harness.start_worker()
    job = harness.submit(customer, [chat_line("a", model="tuned")])

    assert [model.id for model in sdk.models.list()] == ["tiny", "tuned"]
    assert sdk.batches.retrieve(job.public_id).model == "tuned"
    assert "The adapter tuned has jobs waiting" in admin_client.get("/admin/").text
    for page in (f"servedmodel/{tuned.pk}/change", f"job/{job.pk}/change"):
        assert str(job.adapter) in admin_client.get(f"/admin/scheduling/{page}/").text
    changes = {"accepts_jobs": "on", "default_output_limit": 9, "thinks_by_default": "unknown"}
    changes |= {"revisions-TOTAL_FORMS": 0, "revisions-INITIAL_FORMS": 0}
    admin_client.post(f"/admin/scheduling/servedmodel/{tuned.pk}/change/", changes)
    assert sdk.models.retrieve("tuned").inferenceflow["default_output_limit"] == 9
