"""Images and PDFs through the API: uploads, single calls and quotes."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from scheduling.files.store import purge_files
from scheduling.models import Attachment, Job, StoredFile
from tests.api import single_calls
from tests.api.single_calls import answer_all, let_pass, spent, wait_for_queued
from tests.factories import CHAT, jsonl, make_vision_model
from tests.images import data_url, image_line, image_part, opened, pdf, picture
from tests.scheduling.conftest import TIERS
from workers.messages import Feature


@pytest.fixture
def worker(customer, harness):
    make_vision_model(tiers=TIERS)
    return harness.start_worker(model="seeing", features=[Feature.IMAGES])


def stored_packs():
    return StoredFile.objects.exclude(images_of=None).exclude(storage_name="")


def respond(sdk, *parts):
    content = [*parts, {"type": "input_text", "text": "What?"}]
    message = {"role": "user", "content": content}
    return sdk.responses.create(model="seeing", input=[message], background=True)


def test_a_call_that_waits_takes_an_image_which_is_gone_once_it_has_ended(
    customer, harness, sdk, worker
):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(sdk.chat.completions.create, **image_line("", picture("blue"))["body"])
        wait_for_queued()
        assert answer_all(harness, worker, single_calls.completion()) == 1

    assert reply.result().choices[0].message.content == "Hi there"
    (url,) = worker.leases[0].images.values()
    assert opened(url).getpixel((0, 0)) == (0, 0, 255)
    let_pass(harness, minutes=1)
    purge_files()
    assert spent(customer) == single_calls.SOONEST_COST
    assert not stored_packs().exists()


def test_responses_name_uploads_and_share_one_stored_copy(harness, sdk, worker):
    photo = sdk.files.create(file=("a.jpg", picture(kind="JPEG")), purpose="vision")
    scan = sdk.files.create(file=("a.pdf", pdf("red", "blue")), purpose="user_data")
    parts = [
        {"type": "input_image", "file_id": photo.id, "detail": "high"},
        {"type": "input_file", "file_id": scan.id},
    ]
    for _ in range(3):
        respond(sdk, *parts)
    sdk.responses.create(model="seeing", input="Only text", background=True)
    sdk.files.delete(photo.id)

    assert (stored_packs().count(), Attachment.objects.count()) == (1, 2)
    assert [file.purpose for file in sdk.files.list()] == ["user_data"]
    assert sorted(Job.objects.values_list("has_images", "total_requests")) == [
        (False, 1),
        (True, 3),
    ]
    assert answer_all(harness, worker, single_calls.response()) == 4
    assert {len(lease.images) for lease in worker.leases if lease.images} == {3}


def test_a_refused_call_is_free_and_stores_nothing(customer, stranger, sdk, worker, settings):
    theirs = sdk.with_options(api_key=stranger.secret).files.create(
        file=picture(), purpose="vision"
    )
    refused = {
        "image_file_not_found": {"file_id": theirs.id},
        "invalid_image_url": {"image_url": "https://example.invalid/a.png"},
        "invalid_image": {"image_url": data_url(picture(size=(900, 900))[:-200])},
    }
    sound = {"type": "input_image", "image_url": data_url(picture())}
    for code, fields in refused.items():
        with pytest.raises(openai.BadRequestError) as raised:
            respond(sdk, sound, {"type": "input_image", **fields})
        assert (raised.value.code, raised.value.param) == (code, "input[0].content[1]")

    settings.MAX_STORED_BYTES = 10
    with pytest.raises(openai.APIStatusError, match="no room"):
        respond(sdk, sound)
    assert (spent(customer), stored_packs().count()) == (0, 0)


def test_a_call_that_waits_is_refused_if_no_worker_takes_images(customer, harness, http):
    make_vision_model()
    harness.start_worker(model="seeing")
    reply = http.post("/chat/completions", json=image_line("", picture())["body"])
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_worker")
    assert "newer worker" in reply.json()["error"]["message"]


def test_a_quote_counts_images_as_validation_does(customer, harness, sdk, http, worker):
    scan = sdk.files.create(file=("a.pdf", pdf("red", "blue")), purpose="user_data")
    lines = [
        image_line("inline", picture(size=(900, 700))),
        image_line("uploaded", {"type": "file", "file": {"file_id": scan.id}}),
        image_line("remote", image_part("http://example.invalid/a.png")),
    ]
    file = sdk.files.create(file=jsonl(lines), purpose="batch")
    quotes = http.post("/quotes", json={"input_file_id": file.id, "endpoint": CHAT}).json()["data"]
    assert not stored_packs().exists()

    job = harness.submit(customer, lines)
    assert job.open_input_tokens > 900
    assert quotes[-1]["worst_cost_micro_usd"] == job.price.cost(job.open_worst_case)
    assert "invalid_image_url" in str(quotes[-1])
