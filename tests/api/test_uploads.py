import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import openai
import pytest
from django.db.models import F

from scheduling.files import store, uploads
from scheduling.models import StoredFile, Upload
from tests.api.calls import batch_request, create_batch, error_of, upload
from tests.factories import chat_line, jsonl
from tests.web.sockets import open_call, refusal_of


def start(sdk, size, **options):
    fields = {"filename": "in.jsonl", "mime_type": "text/jsonl", "purpose": "batch"}
    return sdk.uploads.create(bytes=size, **fields | options).id


def send(sdk, upload_id, *blocks):
    return [sdk.uploads.parts.create(upload_id, data=block).id for block in blocks]


def refusal(call, *arguments, **options):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*arguments, **options)
    return raised.value.status_code, raised.value.code


def stored_bytes(settings):
    files = (path for path in Path(settings.MEDIA_ROOT).rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files)


def grow_older(age):
    for model in (Upload, StoredFile):
        model.objects.update(expires_at=F("expires_at") - age)


def test_the_sdk_sends_a_file_in_parts_and_a_batch_reads_it(sdk, harness, settings, tmp_path):
    content = jsonl(chat_line(f"é{n}") for n in range(9))
    (path := tmp_path / "données.jsonl").write_bytes(content)

    done = sdk.uploads.upload_file_chunked(
        file=path,
        mime_type="text/jsonl",
        purpose="batch",
        part_size=101,
        md5=hashlib.md5(content).hexdigest(),
    )

    assert (done.status, done.bytes, done.filename) == ("completed", len(content), path.name)
    assert sdk.files.list().data == [done.file]
    assert sdk.files.content(done.file.id).content == content
    assert stored_bytes(settings) == len(content)
    batch = create_batch(sdk, done.file)
    harness.run_background_tasks()
    assert sdk.batches.retrieve(batch.id).request_counts.total == 9


def test_part_ids_give_the_order_and_a_repeated_part_is_dropped(sdk, settings):
    upload_id = start(sdk, 6, expires_after={"anchor": "created_at", "seconds": 7200})
    last, _, first = send(sdk, upload_id, b"def", b"abc", b"abc")
    md5 = base64.b64encode(hashlib.md5(b"abcdef").digest()).decode()

    file = sdk.uploads.complete(upload_id, part_ids=[first, last], md5=md5).file

    assert sdk.files.content(file.id).content == b"abcdef"
    assert (file.expires_at - file.created_at, stored_bytes(settings)) == (7200, 6)


def test_a_refused_completion_loses_no_part(sdk):
    upload_id = start(sdk, 6)
    first, last = send(sdk, upload_id, b"abc", b"def")
    (foreign,) = send(sdk, start(sdk, 3), b"def")

    def complete(*part_ids, **options):
        return sdk.uploads.complete(upload_id, part_ids=part_ids, **options)

    assert refusal(complete, first) == (400, "size_mismatch")
    assert refusal(complete, first, first) == (400, "invalid_part")
    assert refusal(complete, first, foreign) == (400, "invalid_part")
    md5 = hashlib.md5(b"abcdef").hexdigest().upper()
    assert refusal(complete, last, first, md5=md5) == (400, "md5_mismatch")
    assert complete(first, last, md5=md5).status == "completed"


def test_repeated_and_racing_completions_make_one_file(sdk, settings):
    upload_id = start(sdk, 6)
    parts = send(sdk, upload_id, b"abc", b"def")

    def complete(_):
        return sdk.uploads.complete(upload_id, part_ids=parts).file.id

    with ThreadPoolExecutor(4) as pool:
        assert len({*pool.map(complete, range(4)), complete(4)}) == 1
    assert (len(sdk.files.list().data), stored_bytes(settings)) == (1, 6)
    ended = (409, "upload_completed")
    assert refusal(sdk.uploads.complete, upload_id, part_ids=parts[::-1]) == ended
    assert refusal(send, sdk, upload_id, b"x") == refusal(sdk.uploads.cancel, upload_id) == ended


def test_a_part_that_a_cancel_overtakes_is_not_kept(sdk, settings):
    upload_id, really_write = start(sdk, 6), store.write_content
    parts = send(sdk, upload_id, b"abc")

    def write_then_cancel(*arguments, **options):
        really_write(*arguments, **options)
        uploads.cancel_upload(Upload.objects.get())

    with mock.patch.object(store, "write_content", write_then_cancel):
        assert refusal(send, sdk, upload_id, b"def") == (409, "upload_cancelled")

    assert (sdk.uploads.cancel(upload_id).status, stored_bytes(settings)) == ("cancelled", 0)
    assert refusal(sdk.uploads.complete, upload_id, part_ids=parts) == (409, "upload_cancelled")


def test_abandoned_parts_take_room_until_they_expire(sdk, settings):
    settings.MAX_STORED_BYTES = 100
    upload_id = start(sdk, 100)
    parts = send(sdk, upload_id, b"x" * 60)

    with pytest.raises(openai.APIStatusError, match="unfinished uploads take 60"):
        upload(sdk, b"x" * 50)
    full = (413, "storage_limit_reached")
    assert refusal(start, sdk, 50) == refusal(send, sdk, upload_id, b"x" * 50) == full

    grow_older(timedelta(hours=1))
    store.purge_files()
    uploads.forget_old_uploads()
    assert refusal(sdk.uploads.complete, upload_id, part_ids=parts) == (409, "upload_expired")
    assert stored_bytes(settings) == 0
    upload_id = start(sdk, 100)  # It completes although it fills all the room.
    assert sdk.uploads.complete(upload_id, part_ids=send(sdk, upload_id, b"x" * 100)).file

    grow_older(timedelta(hours=26))
    uploads.forget_old_uploads()
    assert (Upload.objects.count(), StoredFile.objects.get().size_bytes) == (0, 100)


def test_a_part_is_no_file(sdk, http):
    (part,) = send(sdk, start(sdk, 3), b"abc")

    assert sdk.files.list().data == []
    error_of(http.get(f"/files/{part}/content"), 404)
    error_of(http.post("/batches", json=batch_request(part)), 404)


def test_the_limits(sdk, settings, web_url, customer):
    settings.MAX_FILE_BYTES = 1000
    upload_id = start(sdk, 1000)

    def unsent_part(upload_id, size):
        path = f"/v1/uploads/{upload_id}/parts"
        return refusal_of(open_call(web_url, "POST", path, customer.secret, Content_Length=size))

    assert refusal(start, sdk, 1001) == (413, "file_too_large")
    assert refusal(start, sdk, -1) == refusal(start, sdk, 1, purpose="fine-tune")
    assert unsent_part(upload_id, 65 * 2**20) == (413, "part_too_large")
    assert unsent_part("upload_unknown", 10) == (404, "upload_not_found")
    with mock.patch.multiple(uploads, MAX_PART_BYTES=3, MAX_PARTS=1, MAX_PENDING_UPLOADS=1):
        assert refusal(send, sdk, upload_id, b"abcd") == (413, "part_too_large")
        assert refusal(send, sdk, upload_id, b"abc", b"d") == (429, "too_many_parts")
        assert refusal(start, sdk, 1) == (429, "too_many_uploads")
