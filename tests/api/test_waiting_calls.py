"""Calls that wait for their answer, through the SDK in strict validation."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from billing.models import Posting
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, Outcome, Request, SingleRequest
from scheduling.singles import stopping
from scheduling.singles.calls import Call
from scheduling.singles.submission import submit
from tests.api.calls import error_of
from tests.api.single_calls import (
    CALL,
    CHAT,
    CHEAPEST_COST,
    MESSAGES,
    OPENING,
    RESPONSE,
    SOONEST_COST,
    answer_all,
    completion,
    let_pass,
    response,
    spent,
    wait_for_queued,
)
from tests.factories import make_customer
from tests.waiting import wait_until
from workers.messages import Priority

PATH = "/chat/completions"


@pytest.fixture
def worker(customer, harness):
    return harness.start_worker()


@pytest.fixture
def pool(customer):
    with ThreadPoolExecutor() as pool:
        yield pool
        for single in SingleRequest.objects.all():  # Or a failed test would wait for its call.
            stopping.cancel(single)


@pytest.fixture
def answered(harness, worker, pool):
    """Makes a call, and answers it with the body."""

    def answered(call, body, **changes):
        future = pool.submit(call)
        wait_for_queued()
        assert answer_all(harness, worker, body, **changes) == 1
        return future.result()

    return answered


def retry(count):
    return {"X-Stainless-Retry-Count": str(count)}


def orphan(customer, **options):
    """The request of a call whose web process then died."""
    body = {name: value for name, value in CHAT.items() if name != "model"}
    call = Call(api_key=customer.key, endpoint=f"/v1{PATH}", model="tiny", body=body, **options)
    return call, submit(call)


@pytest.mark.parametrize(("tier", "cost"), [("default", SOONEST_COST), ("flex", CHEAPEST_COST)])
def test_a_call_is_answered_and_billed_at_its_tier(sdk, http, customer, answered, tier, cost):
    chat = answered(lambda: sdk.chat.completions.create(**CHAT, service_tier=tier), completion())

    assert (chat.choices[0].message.content, chat.service_tier) == ("Hi there", tier)
    assert spent(customer) == cost
    (usage,) = http.get("/usage").json()["data"]
    assert (usage["requests"], usage["cost_micro_usd"], usage["batch_id"]) == (1, cost, None)
    assert {entry["batch_id"] for entry in http.get("/wallet/ledger").json()["data"]} == {None}
    assert sdk.batches.list().data == sdk.files.list().data == []


def test_a_chats_stream_adds_up_to_its_answer(sdk, answered):
    def call():
        with sdk.chat.completions.stream(**CHAT, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    chat = answered(call, completion("tool_calls", tool_calls=[CALL, CALL | {"id": "call_2"}]))

    (choice,) = chat.choices
    assert (choice.message.content, choice.finish_reason) == ("Hi there", "tool_calls")
    assert [each.id for each in choice.message.tool_calls] == ["call_1", "call_2"]
    assert chat.usage.total_tokens == 15


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_streams(sdk, answered):
    choice = {"index": 0, "text": " world", "logprobs": None, "finish_reason": "stop"}
    body = completion() | {"object": "text_completion", "choices": [choice]}

    chunks = answered(
        lambda: list(sdk.completions.create(model="tiny", prompt="Hello", stream=True)), body
    )

    assert [chunk.choices[0].text for chunk in chunks] == [" world"]


def test_a_response_streams_and_can_be_retrieved(sdk, answered):
    def call():
        with sdk.responses.stream(**RESPONSE) as stream:
            return list(stream), stream.get_final_response()

    events, final = answered(call, response(reasoning="Hmm", tool_calls=[CALL]))

    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert deltas == ["Hmm", "Hi there", "{}"]
    assert sdk.responses.retrieve(final.id).output_text == final.output_text == "Hi there"
    with pytest.raises(openai.BadRequestError):
        sdk.responses.cancel(final.id)


@pytest.mark.parametrize(
    ("path", "changes", "status", "param"),
    [
        (PATH, {"model": "other"}, 404, "model"),
        (PATH, {"model": None}, 400, "model"),
        (PATH, {"messages": None}, 400, "messages"),
        (PATH, {"priority": 1}, 400, "priority"),
        (PATH, {"max_tokens": 10**6}, 400, "messages"),
        (PATH, {"messages": [{"role": "user", "content": "x" * 2**21}]}, 400, "messages"),
        (PATH, {"messages": [{"role": "user", "content": "\ud83d"}]}, 400, None),
        (PATH, {"service_tier": "cheap"}, 400, "service_tier"),
        (PATH, {"background": True}, 400, "background"),
        ("/embeddings", {}, 400, "model"),
    ],
)
def test_a_bad_body_is_refused_as_a_line_would_be(http, model, path, changes, status, param):
    headers = {"Content-Type": "application/json"}

    refused = http.post(path, content=json.dumps(CHAT | changes), headers=headers)

    assert error_of(refused, status)["param"] == param
    assert not Job.objects.exists()


def test_no_credit_and_no_worker_are_refused_at_no_cost(http, harness):
    assert error_of(http.post(PATH, json=CHAT), 503)["code"] == "no_worker"
    http.headers["Authorization"] = f"Bearer {make_customer('poor', SOONEST_COST).secret}"
    assert error_of(http.post(PATH, json=CHAT), 402)["code"] == "insufficient_credit"

    assert not Job.objects.exists()
    assert set(Posting.objects.values_list("kind", flat=True)) == {"credit"}


def test_behind_a_backlog_flex_is_refused_and_a_plain_call_goes_first(
    http, harness, customer, worker, pool
):
    harness.submit(customer, 50)
    harness.dispatch()
    flex = http.post(PATH, json=CHAT | {"service_tier": "flex"})
    assert error_of(flex, 429)["code"] == "no_capacity"
    assert "x-should-retry" not in flex.headers

    pool.submit(http.post, PATH, json=CHAT)
    wait_for_queued()
    worker.answer(worker.take()[0])
    harness.dispatch()

    worker.take()
    assert (worker.leases[-1].job[:6], worker.leases[-1].priority) == ("calls_", Priority.URGENT)


def test_a_call_that_gets_no_room_is_refused_after_a_while(http, harness, customer, worker, pool):
    call = pool.submit(http.post, PATH, json=CHAT)
    wait_for_queued()

    let_pass(harness, seconds=10)
    assert Request.objects.exists()
    let_pass(harness, seconds=10)

    assert error_of(call.result(), 429)["code"] == "no_capacity"
    assert spent(customer) == 0


def test_the_engines_refusal_is_passed_on_at_no_cost(http, customer, answered):
    error = {"message": "No.", "type": "invalid_request_error", "param": "n", "code": None}

    refused = answered(lambda: http.post(PATH, json=CHAT), {"error": error}, status_code=400)

    assert error_of(refused, 400) == error
    assert spent(customer) == 0


def test_hanging_up_cancels_and_a_late_result_is_fenced(http, harness, customer, worker):
    with pytest.raises(httpx2.ReadTimeout):
        http.post(PATH, json=CHAT, timeout=0.5)

    assert wait_until(SingleRequest.objects.filter(status="cancelled").exists, 20)
    assert spent(customer) == 0

    call, single = orphan(customer)
    harness.dispatch()
    (request,) = worker.take()
    stopping.hang_up(call, single)
    worker.beat()
    harness.dispatch()
    worker.answer_all()
    harness.dispatch()

    assert worker.revoked == [(request.id, request.epoch)]
    assert spent(customer) == 0


@pytest.mark.parametrize(
    ("first", "again"), [(retry(0), retry(1)), ({"Idempotency-Key": "a"},) * 2]
)
def test_a_repeated_call_gets_the_same_answer_and_pays_once(http, customer, answered, first, again):
    sent = answered(lambda: http.post(PATH, json=CHAT, headers=first), completion())

    assert http.post(PATH, json=CHAT, headers=again).json() == sent.json()
    assert spent(customer) == SOONEST_COST


def test_a_key_cannot_be_reused_for_another_body(http, customer, worker):
    orphan(customer, idempotency_key="a")

    reused = http.post(
        PATH, json=CHAT | {"messages": MESSAGES * 2}, headers={"Idempotency-Key": "a"}
    )

    assert error_of(reused, 409)["code"] == "idempotency_key_reused"


def test_a_retry_that_overtakes_the_hang_up_keeps_the_request(harness, customer, worker):
    call, single = orphan(customer, retry_count=0)
    _, again = orphan(customer, retry_count=1)

    stopping.hang_up(call, single)

    assert again.pk == single.pk
    assert answer_all(harness, worker, completion()) == 1


def test_equal_calls_stay_apart_also_when_one_is_retried_after_no_answer(customer, worker):
    _, first = orphan(customer, retry_count=0)
    stopping.hang_up(*orphan(customer, retry_count=0))

    _, retried = orphan(customer, retry_count=1)

    assert retried.pk != first.pk
    assert Request.objects.count() == 2


def test_an_unsent_answer_waits_for_a_retry_and_is_then_refunded(http, harness, customer, worker):
    orphan(customer, idempotency_key="retried")
    orphan(customer, idempotency_key="lost")
    assert answer_all(harness, worker, completion()) == 2
    let_pass(harness, seconds=20)

    assert http.post(PATH, json=CHAT, headers={"Idempotency-Key": "retried"}).status_code == 200
    let_pass(harness, seconds=20)

    assert spent(customer) == SOONEST_COST
    assert Job.objects.get().status == "completed"
    let_pass(harness, minutes=25)
    assert SingleRequest.objects.count() == Outcome.objects.count() == 0


def test_an_operator_can_cancel_a_rolling_job(http, harness, customer, worker, pool):
    orphan(customer)
    answer_all(harness, worker, completion())
    call = pool.submit(http.post, PATH, json=CHAT)
    wait_for_queued()

    cancel_job(Job.objects.get().pk)
    harness.run_background_tasks()

    error_of(call.result(), 503)
    assert customer.wallet.available_micro_usd == OPENING
