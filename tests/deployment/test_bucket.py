"""Every use of storage, on a real S3 server. test_compose.py runs a whole job through one."""

import gzip
import hashlib
import json
import runpy
import tracemalloc
import uuid
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.files import File
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.operations.backup.create import take_backup
from inferenceflow.settings import storage as storage_settings
from scheduling.files import store
from scheduling.intake.reader import read_lines
from scheduling.intake.sampling import estimate_file
from scheduling.intake.validation import file_limits
from scheduling.media import packs
from scheduling.models import StoredFile
from tests.factories import CHAT, chat_line, jsonl, make_customer, make_model, make_vision_model
from tests.images import data_url, image_line, picture
from tests.scheduling.harness import Harness

MIB = 2**20


@pytest.fixture
def configure(bucket, settings, monkeypatch):
    def configure(**changes):
        for name, value in (bucket.env | changes).items():
            monkeypatch.setenv(name, value)
        settings.STORAGES = runpy.run_path(storage_settings.__file__)["STORAGES"]

    configure()
    return configure


@pytest.fixture
def customer(configure, transactional_db):
    return make_customer()


def upload(customer, data):
    return store.save_upload(customer.tenant, ContentFile(data), filename="in.jsonl")


def download(client, customer, file):
    key = {"Authorization": f"Bearer {customer.secret}"}
    return client.get(f"/v1/files/{file.public_id}/content", headers=key)


@pytest.mark.parametrize("data", [b"", b"x", bytes(range(256)) * 999], ids=len)
def test_a_download_gives_the_bytes_and_their_length(customer, client, bucket, data):
    file = upload(customer, data)

    response = download(client, customer, file)

    assert (response["Content-Length"], response.getvalue()) == (str(len(data)), data)
    assert bucket.files() == [bucket.folder / "some/prefix" / file.storage_name]


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_quote_samples_it(customer, pack):
    make_model()
    file = upload(customer, pack(jsonl(chat_line(f"q{n}") for n in range(700))))

    assert estimate_file(file, CHAT).requests == 700


def test_a_jobs_images_are_read_from_their_places_in_it(customer):
    make_vision_model()
    lines = [image_line(colour, picture(colour)) for colour in ("red", "lime", "blue")]
    job = Harness().submit(customer, lines)
    bodies = (json.loads(request.body) for request in job.requests.order_by("line"))
    red, _, blue = (body["messages"][0]["content"][0]["image_url"]["url"] for body in bodies)

    places = {url: place for (_, url), place in packs.locate({job.pk: [red, blue]}).items()}
    urls = packs.read_as_data_urls(places)

    assert urls == {red: data_url(picture("red")), blue: data_url(picture("blue"))}


def test_deleted_and_expired_files_leave_the_bucket(customer, bucket):
    deleted, expired, kept = (upload(customer, b"{}") for _ in range(3))
    StoredFile.objects.filter(pk=expired.pk).update(expires_at=timezone.now() - timedelta(1))

    store.delete_file(customer.tenant, deleted.public_id)
    store.purge_files()

    assert [path.name for path in bucket.files()] == [kept.public_id]


def test_memory_does_not_grow_with_a_file(customer, client, tmp_path):
    """Through an upload, a validation's reading, a download and a backup."""
    upload(customer, b"warms the libraries up")
    line, count = b"x" * (MIB // 16 - 1) + b"\n", 64 * 16
    with (tmp_path / "large").open("w+b") as large:
        large.writelines(line for _ in range(count))
        large.seek(0)
        sent, received = hashlib.file_digest(large, "md5"), hashlib.md5()
        tracemalloc.start()
        try:
            file = store.save_upload(customer.tenant, File(large), filename="large")
            with store.open_file(file) as stream:
                lines = sum(1 for _ in read_lines(stream, file_limits()))
            for block in download(client, customer, file):
                received.update(block)
            take_backup(tmp_path / "backup.zip")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert (file.size_bytes, lines, received.digest()) == (64 * MIB, count, sent.digest())
    assert peak < 32 * MIB


def test_a_backup_is_restored_into_an_empty_prefix(
    customer, bucket, empty_database_url, cli, tmp_path
):
    kept, lost = upload(customer, b"kept"), upload(customer, b"lost")
    default_storage.delete(lost.storage_name)
    service = {
        "DATABASE_URL": empty_database_url,
        "REDIS_URL": "redis://127.0.0.1:0",
        "SECRET_KEY": uuid.uuid4().hex + uuid.uuid4().hex,
    }

    manifest = take_backup(tmp_path / "backup.zip")
    refused = cli("restore", "backup.zip", **service, STORAGE_ROOT=f"s3://{bucket.folder.name}")
    done = cli("restore", "backup.zip", **service, STORAGE_ROOT=f"s3://{bucket.folder.name}/new")

    assert manifest.lost_files == [lost.storage_name]
    assert "storage is not empty" in refused.stderr
    assert done.code == 0, done.stderr
    assert (bucket.folder / "new" / kept.storage_name).read_bytes() == b"kept"


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"STORAGE_ROOT": "s3://misspelt"}, "bucket misspelt: NoSuchBucket"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
    ],
    ids=["bucket", "key"],
)
def test_a_wrong_setting_is_named_and_writes_off_no_file(
    customer, configure, tmp_path, mistake, cause
):
    file = upload(customer, b"{}")
    configure(**mistake)

    with pytest.raises(DomainError, match=cause):
        take_backup(tmp_path / "backup.zip")
    with pytest.raises(OSError, match=cause):
        upload(customer, b"{}")
    with pytest.raises(OSError, match=cause):
        store.delete_file(customer.tenant, file.public_id)

    assert StoredFile.objects.get().storage_name == file.storage_name  # A sweep tries again.


@pytest.mark.parametrize("root", ["s3://", "gs://bucket", "https://example.com/bucket"])
def test_another_kind_of_address_is_not_taken_for_a_folder(configure, root):
    with pytest.raises(ImproperlyConfigured, match="s3://BUCKET"):
        configure(STORAGE_ROOT=root)
