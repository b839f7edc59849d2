"""Images and PDFs in batches: what workers get, what is billed, and what is stored."""

import asyncio
import json
from pathlib import Path
from unittest import mock

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.utils import timezone

from billing.errors import NotFoundError
from scheduling import background
from scheduling.dispatcher import image_leases
from scheduling.files import store
from scheduling.forecasting.snapshot import Snapshot
from scheduling.intake import chunks, parallel, validation
from scheduling.intake.retrying import retry_job
from scheduling.jobs.queries import IMAGES_NEED_NEWER_WORKER, waiting_reasons
from scheduling.jobs.stopping import cancel_job
from scheduling.media.packs import forget_removed_packs
from scheduling.media.previews import preview, sources_of
from scheduling.models import Attachment
from tests.factories import chat_line, jsonl, make_customer
from tests.images import image_line, noise, opened, pdf, pdf_part, picture
from tests.scheduling.harness import fresh, lines_of
from workers.engines import RejectedError
from workers.engines.simulated import SimulatedEngine
from workers.images import with_images
from workers.messages import Feature

TEXT_TOKENS = len("user:What?;")


def engine_bodies(worker):
    """What the engine gets for each request that the worker was leased."""
    worker.take()
    requests = [with_images(lease, each) for lease in worker.leases for each in lease.requests]
    return [json.loads(bytes(request.body)) for request in requests]


def images_in(body):
    parts = body["messages"][0]["content"]
    return [opened(part["image_url"]["url"]) for part in parts if part["type"] == "image_url"]


def test_images_and_pages_reach_the_engine_as_data_urls_and_are_billed(harness, customer, worker):
    lines = [image_line("image", picture("red")), image_line("pdf", pdf_part(pdf("blue", "lime")))]
    job = harness.submit(customer, lines)
    assert job.open_input_tokens == 2 * TEXT_TOKENS + 4 * 2 + 2 * (10 * 5)

    harness.dispatch()
    (image,), (first, second) = map(images_in, engine_bodies(worker))
    assert (image.size, image.getpixel((9, 9))) == ((112, 56), (255, 0, 0))
    assert first.size == second.size == (280, 140)
    assert first.getpixel((9, 9))[2] > 250 < second.getpixel((9, 9))[1]

    harness.run(worker)
    assert (fresh(job).status, fresh(job).input_tokens) == ("completed", job.open_input_tokens)


def test_the_simulated_engine_answers_each_image_in_its_own_way(harness, customer, worker):
    colours = ("red", "blue", "red")
    harness.submit(customer, [image_line(str(n), picture(c)) for n, c in enumerate(colours)])
    harness.dispatch()
    worker.take()

    async def answers():
        engine = SimulatedEngine()
        await engine.load(worker.assignment.model)
        pairs = [(lease, each) for lease in worker.leases for each in lease.requests]
        return [await engine.answer(lease, with_images(lease, each)) for lease, each in pairs]

    red, blue, red_again = (body["choices"] for body, _ in asyncio.run(answers()))
    assert red == red_again != blue


def errors_of(job):
    lines = lines_of(fresh(job).error_file)
    return {line["custom_id"]: line["response"]["body"]["error"] for line in lines}


def stored_bytes(settings):
    return sum(path.stat().st_size for path in Path(settings.MEDIA_ROOT).rglob("*_images_*"))


def test_an_image_that_many_lines_use_is_stored_once_and_goes_with_its_job(
    harness, customer, worker, settings
):
    photo = noise((60, 60))
    job = harness.submit(customer, [image_line(str(n), photo) for n in range(70)])

    assert (Attachment.objects.count(), stored_bytes(settings)) == (1, len(photo))
    assert max(len(request.body) for request in job.requests.all()) < 300
    assert list(store.files_of(customer.tenant)) == [job.input_file]
    harness.dispatch()
    worker.take()
    assert {len(lease.images) for lease in worker.leases} == {1}

    harness.run(worker)
    store.purge_files()
    assert fresh(job).answered_requests == 70
    assert (Attachment.objects.count(), stored_bytes(settings)) == (0, 0)
    forget_removed_packs()
    assert not job.image_packs.exists()


@pytest.mark.parametrize("ending", ["cancelled", "malformed", "no_room"])
def test_images_go_with_a_job_that_does_not_run(harness, customer, seeing, settings, ending):
    lines = [image_line("a", picture()), *["not JSON"] * (ending == "malformed")]
    if ending == "no_room":
        settings.MAX_STORED_BYTES = len(jsonl(lines)) + 10
    job = harness.submit(customer, lines)
    if ending == "cancelled":
        assert stored_bytes(settings) > 0
        cancel_job(job.pk)
        harness.run_background_tasks()

    store.purge_files()
    codes = {
        "cancelled": [],
        "malformed": ["invalid_json_line"],
        "no_room": ["storage_limit_reached"],
    }
    assert [error["code"] for error in fresh(job).errors] == codes[ending]
    assert (Attachment.objects.count(), stored_bytes(settings)) == (0, 0)


def test_each_bad_attachment_costs_only_its_own_line(harness, customer, worker, settings):
    settings.MAX_LINE_BYTES, settings.MAX_REQUEST_IMAGES = 100_000, 8
    settings.MAX_IMAGE_BYTES = 50_000
    large = image_line("image_file_too_large/line", noise((300, 300)))
    in_system = image_line("unsupported_content/system", picture())
    in_system["body"]["messages"][0]["role"] = "system"
    forged = {"type": "text", "image_url": {"url": "http://x", "tokens": 1, "size_bytes": 1}}
    bad = [
        image_line("invalid_image_url/http", "http://example.invalid/a.png"),
        image_line("invalid_image_url/path", "/etc/passwd"),
        image_line("invalid_image_url/file", "file:///etc/passwd"),
        image_line("invalid_image_url/stored", f"attachment:{'0' * 32}/0"),
        image_line("invalid_base64_image/text", "data:image/png;base64,not base64!"),
        image_line("invalid_image/nothing", {"type": "image_url"}),
        image_line("image_file_not_found/nul", {"type": "file", "file": {"file_id": "a\0"}}),
        image_line("image_file_too_large/bytes", noise((140, 140))),
        large,
        json.dumps(large | {"custom_id": "image_file_too_large/sorted"}, sort_keys=True),
        image_line("too_many_images/parts", *[picture()] * 9),
        image_line("too_many_images/pages", *[pdf_part(pdf(*["red"] * 5))] * 2),
        image_line("context_length_exceeded/images", *[picture(size=(1000, 1000))] * 7),
        image_line("context_length_exceeded/text", picture(), text="a" * 8170),
        image_line("invalid_parameter/cut", picture(), truncate_prompt_tokens=10),
        image_line("unsupported_content/forged", picture(), forged),
        in_system,
    ]
    job = harness.submit(customer, [*bad, image_line("sound", picture())])
    harness.run(worker)

    errors = errors_of(job)
    assert {key: error["code"] for key, error in errors.items()} == {
        key: key.partition("/")[0] for key in errors
    }
    assert len(errors) == len(bad)
    assert errors["invalid_image_url/http"]["param"] == "messages[0].content[0]"
    assert "`data:` URL" in errors["invalid_image_url/http"]["message"]
    assert (fresh(job).answered_requests, fresh(job).input_tokens) == (1, TEXT_TOKENS + 8)

    retry = retry_job(customer.key, fresh(job), {})
    harness.run_background_tasks()
    assert fresh(retry).total_requests == len(bad) - 2  # The two long lines cannot be copied.


def test_a_model_that_cannot_see_rejects_the_line_free(harness, customer):
    lines = [image_line("image", picture(), model="tiny"), chat_line("text", max_tokens=10)]
    job = harness.submit(customer, lines)
    harness.run(harness.start_worker())

    assert "cannot see" in errors_of(job)["image"]["message"]
    assert fresh(job).input_tokens == len("user:Hello\n")


def test_images_are_found_however_late_and_however_spelt(harness, customer, worker, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_LINES", 2)
    monkeypatch.setattr(parallel, "_processes", 2)
    texts = [chat_line(f"text-{n}", model="seeing", max_tokens=10) for n in range(12)]
    escaped = json.dumps(image_line("escaped", picture())).replace("image_url", r"\u0069mage_url")
    nested = image_line("nested", picture("blue"))
    nested["body"]["extra_body"] = {"messages": nested["body"].pop("messages")}

    job = harness.submit(customer, [*texts[:9], escaped, *texts[9:], nested])
    assert (job.open_requests, job.failed_requests, Attachment.objects.count()) == (14, 0, 2)


def test_a_small_file_with_slow_images_moves_to_the_queue_for_large_ones(
    harness, customer, seeing, monkeypatch
):
    monkeypatch.setattr(validation, "_SMALL_IMAGE_SECONDS", 0)
    job = harness.submit(customer, [image_line("a", picture())], admit=False)
    background.run_inline(customer.tenant.pk, large=False)
    assert (fresh(job).status, fresh(job).unpacks_large) == ("validating", True)

    background.run_inline(customer.tenant.pk, large=True)
    assert (fresh(job).status, fresh(job).open_requests) == ("in_progress", 1)


def test_an_older_worker_gets_no_images_and_goes_on_with_text(harness, customer, seeing):
    older = harness.start_worker("older", "seeing")
    with_images = harness.submit(customer, [image_line(str(n), picture()) for n in range(20)])
    texts = [chat_line(str(n), model="seeing", max_tokens=10) for n in range(20)]
    job = harness.submit(customer, texts)

    harness.run(older)
    assert (fresh(job).status, fresh(with_images).answered_requests) == ("completed", 0)
    assert waiting_reasons([with_images]) == {with_images.pk: IMAGES_NEED_NEWER_WORKER}
    assert not Snapshot.read(seeing.current_revision, timezone.now(), for_images=True).has_workers

    newer = harness.start_worker("newer", "seeing", features=[Feature.IMAGES])
    job = harness.submit(customer, texts)
    newer.take()
    for _ in range(3):  # The newer worker is full all the while, and its leases could be stolen.
        harness.dispatch(after=1)
        older.answer_all()
        newer.beat()
    harness.run(older)
    assert fresh(job).status == "completed"
    harness.run(older, newer)
    assert fresh(with_images).status == "completed"
    assert with_images.public_id not in {lease.job for lease in older.leases}


def test_a_lease_is_sent_again_after_a_storage_outage(harness, customer, worker, settings):
    settings.WORKER_SILENT_SECONDS = 100
    job = harness.submit(customer, [image_line("a", picture())])
    with mock.patch.object(image_leases, "read_as_data_urls", side_effect=OSError):
        harness.dispatch()
    assert worker.take() == []

    harness.dispatch(after=settings.LEASE_SECONDS + 1)
    harness.run(worker)
    assert fresh(job).answered_requests == 1


def test_a_request_whose_image_was_lost_fails_without_reaching_the_engine(
    harness, customer, worker
):
    job = harness.submit(customer, [image_line("a", picture())])
    default_storage.delete(job.image_packs.get().storage_name)
    harness.dispatch()

    with pytest.raises(RejectedError, match="no longer stored"):
        engine_bodies(worker)


def test_a_preview_is_small_and_only_of_the_tenants_own_files(customer):
    content = ContentFile(pdf("blue", "red", size=(2000, 1000)))
    file = store.save_upload(customer.tenant, content, filename="a.pdf", purpose="user_data")
    (source,) = sources_of(image_line("", {"type": "file", "file": {"file_id": str(file)}})["body"])

    assert preview(customer.tenant, source).size == (512, 256)
    with pytest.raises(NotFoundError):
        preview(make_customer("stranger").tenant, source)
