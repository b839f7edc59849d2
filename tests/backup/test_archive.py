import json
import uuid
import zipfile
from datetime import UTC, datetime
from unittest import mock

import psycopg
import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.management import CommandError, call_command
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.operations.backup import create
from inferenceflow.operations.backup.archive import MANIFEST, open_archive
from scheduling.files.store import delete_file, save_upload
from tests.factories import make_customer


@pytest.fixture
def files(transactional_db):
    tenant = make_customer().tenant
    return [save_upload(tenant, ContentFile(b"%d" % n * 500), filename="f") for n in range(2)]


@pytest.fixture
def archive(files, tmp_path):
    create.take_backup(tmp_path / "backup.zip")
    return tmp_path / "backup.zip"


def test_it_restores_into_configured_servers(archive, files, database_url, cli, tmp_path):
    name = f"restored_{uuid.uuid4().hex}"
    with psycopg.connect(database_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    service = {
        "DATABASE_URL": f"{database_url.rpartition('/')[0]}/{name}",
        "REDIS_URL": "redis://127.0.0.1:0",
        "SECRET_KEY": uuid.uuid4().hex + uuid.uuid4().hex,
    }

    refused = cli("restore", archive, STORAGE_ROOT=str(tmp_path / "storage"), **service)
    restored = cli("restore", archive, STORAGE_ROOT=str(tmp_path / "new"), **service)

    assert "storage is not empty" in refused.stderr
    assert restored.code == 0, restored.stderr
    assert (tmp_path / "new" / files[1].storage_name).read_bytes() == b"1" * 500
    with psycopg.connect(service["DATABASE_URL"]) as database:
        assert database.execute("SELECT name FROM billing_tenant").fetchall() == [("acme",)]
        with pytest.raises(psycopg.errors.RaiseException):  # The ledger is append-only still.
            database.execute("DELETE FROM billing_posting")


def test_it_is_private_and_never_overwritten(archive):
    assert archive.stat().st_mode & 0o077 == 0
    assert [path.name for path in archive.parent.glob("*backup*")] == ["backup.zip"]
    with pytest.raises(DomainError, match="exists already"):
        create.take_backup(archive)
    with pytest.raises(DomainError, match="No such file or directory"):
        create.take_backup(archive.parent / "absent" / "backup.zip")


def test_a_missing_folder_is_made_and_keeps_every_backup(files, tmp_path):
    folder = tmp_path / "backups" / "nightly"
    for day in (1, 2):
        with mock.patch.object(timezone, "now", return_value=datetime(2030, 1, day, tzinfo=UTC)):
            call_command("backup", f"{folder}/")

    names = sorted(path.name for path in folder.iterdir())
    assert names == [f"inferenceflow-2030010{day}T000000Z.zip" for day in (1, 2)]
    with pytest.raises(CommandError, match="is a file, not a folder"):
        call_command("backup", f"{folder / names[0]}/")


def test_files_that_come_and_go_meanwhile_leave_it_consistent(files, tmp_path, monkeypatch):
    add_files, tenant, new = create._add_files, files[0].tenant, []

    def add_files_among_customers(archive, names):
        if not new:
            delete_file(tenant, files[0].public_id)
            new.append(save_upload(tenant, ContentFile(b"new"), filename="f"))
        return add_files(archive, names)

    monkeypatch.setattr(create, "_add_files", add_files_among_customers)
    manifest = create.take_backup(tmp_path / "backup.zip")

    assert set(manifest.files) == {files[1].storage_name, new[0].storage_name}
    assert manifest.lost_files == []


def test_a_file_that_was_lost_before_does_not_stop_it(files, tmp_path):
    default_storage.delete(files[0].storage_name)

    manifest = create.take_backup(tmp_path / "backup.zip")

    assert manifest.lost_files == [files[0].storage_name]


def test_a_damaged_or_foreign_archive_is_refused(archive):
    whole = archive.read_bytes()
    with zipfile.ZipFile(archive) as source:
        manifest = json.loads(source.read(MANIFEST))

    def refusal():
        with pytest.raises(DomainError) as raised, open_archive(archive):
            pass
        return str(raised.value)

    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for data in (b"", b"text", whole[:middle], flipped):
        archive.write_bytes(data)
        assert "is damaged" in refusal()
    for change, cause in [({"format": 99}, "later release"), ({"files": ["../x"]}, "is damaged")]:
        with zipfile.ZipFile(archive, "w") as forged:
            forged.writestr(MANIFEST, json.dumps(manifest | {"secrets": []} | change))
            forged.writestr("database.dump", "")
            forged.writestr("files/../x", "")
        assert cause in refusal()
