"""However a create is repeated, it makes one batch."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from scheduling.models import Job
from tests.api.calls import batch_request, create_batch, upload
from tests.api.loopback import serving


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "night-1"}])
def test_replies_lost_on_the_wire_make_no_second_batch(sdk, live_server, headers):
    def forward_and_drop_two_replies(call, wire):
        reply = httpx2.post(
            live_server.url + call.path, headers=call.headers.items(), content=call.body
        )
        if len(proxy.calls) == 3:
            return reply.status_code, {"Content-Type": "application/json"}, reply.content
        return None

    file = upload(sdk)
    with serving(forward_and_drop_two_replies) as proxy:
        lossy = sdk.with_options(base_url=f"{proxy.url}/v1")
        batch = create_batch(lossy, file, extra_headers=headers)

    assert len(proxy.calls) == 3
    assert Job.objects.get().public_id == batch.id


@pytest.mark.parametrize("headers", [{"Idempotency-Key": "k"}, {"X-Stainless-Retry-Count": "1"}])
def test_repeats_that_arrive_together_make_one_batch(sdk, http, headers):
    request = batch_request(upload(sdk).id)

    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: http.post("/batches", json=request, headers=headers), range(8))

    assert {reply.json()["id"] for reply in replies} == {Job.objects.get().public_id}


def test_of_two_bodies_racing_for_one_key_one_wins(sdk, http):
    file = upload(sdk)

    def create(window):
        request = batch_request(file.id, completion_window=window)
        return http.post("/batches", json=request, headers={"Idempotency-Key": "k"}).status_code

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(create, ["1h", "6h"] * 3)) == [200] * 3 + [409] * 3
    assert Job.objects.count() == 1


def test_a_repeat_is_answered_at_the_limit_and_after_its_file_has_gone(sdk, settings, stranger):
    settings.MAX_ACTIVE_JOBS = 1
    file, key = upload(sdk), {"extra_headers": {"Idempotency-Key": "k"}}
    batch = create_batch(sdk, file, **key)
    sdk.files.delete(file.id)

    assert create_batch(sdk, file, **key).id == batch.id
    with pytest.raises(openai.NotFoundError) as missing:
        create_batch(sdk.with_options(api_key=stranger.secret), file, **key)
    assert missing.value.param == "input_file_id"
