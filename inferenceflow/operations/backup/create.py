"""Taking a backup while jobs run.

A stored file is written before its row and never changes, so the files that one snapshot of the
database names are consistent with it. Only a deletion can come between them; then a later snapshot
is taken.
"""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from django.conf import settings
from django.core.files.storage import default_storage
from django.db import connection, transaction
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from billing.errors import ConflictError, DomainError
from inferenceflow.operations.backup import dumps
from inferenceflow.operations.backup.archive import DATABASE, FILES, MANIFEST, SECRETS, Manifest
from inferenceflow.output.formats import as_json
from inferenceflow.stack.home import Home
from inferenceflow.stack.servers import SERVER_PASSWORDS
from scheduling.models import StoredFile


def take_backup(path: Path) -> Manifest:
    """Write a backup to `path` atomically, readable only by its owner."""
    if path.exists():
        raise ConflictError(f"{path} exists already: choose another name.")
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as temporary:
            with zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                manifest = _write_archive(archive)
            temporary.flush()
            os.fsync(temporary.fileno())
            Path(temporary.name).replace(path)
            Path(temporary.name).touch()  # The context manager expects a file to delete.
    except OSError as error:
        raise DomainError(f"The backup to {path} failed ({error.strerror}).") from error
    return manifest


def _write_archive(archive: zipfile.ZipFile) -> Manifest:
    # Most files are copied first, since an open snapshot slows the dispatcher.
    missing = _add_files(archive, _stored_names())
    while True:
        with transaction.atomic(durable=True):
            snapshot, names = _export_snapshot(), _stored_names()
            known_before, missing = missing, _add_files(archive, names)
            if missing <= known_before:
                return _finish(archive, snapshot, names - missing, lost=missing)


def _export_snapshot() -> str:
    with connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        cursor.execute("SELECT pg_export_snapshot()")
        return str(cursor.fetchone()[0])


def _stored_names() -> set[str]:
    return set(StoredFile.objects.exclude(storage_name="").values_list("storage_name", flat=True))


def _add_files(archive: zipfile.ZipFile, names: Iterable[str]) -> set[str]:
    """Copy the named files into the archive. Returns the names that the storage lacks."""
    missing, added = set(), set(archive.namelist())
    for name in sorted(name for name in names if FILES + name not in added):
        try:
            source = default_storage.open(name, "rb")
        except FileNotFoundError:
            missing.add(name)
            continue
        with source, archive.open(FILES + name, "w", force_zip64=True) as target:
            shutil.copyfileobj(source, target)
    return missing


def _finish(
    archive: zipfile.ZipFile, snapshot: str, files: set[str], *, lost: set[str]
) -> Manifest:
    manifest = Manifest(
        release=version("inferenceflow"),
        taken_at=timezone.now(),
        postgres_major=dumps.server_major(),
        migrations=sorted(MigrationRecorder(connection).applied_migrations()),
        files=sorted(files),
        lost_files=sorted(lost),
        secrets=_add_secrets(archive) if settings.LOCAL_STACK else [],
    )
    # A bare ZipInfo is stored uncompressed, since pg_dump has compressed it.
    with archive.open(zipfile.ZipInfo(DATABASE), "w", force_zip64=True) as target:
        dumps.dump(snapshot, target)
    archive.writestr(MANIFEST, as_json(manifest))
    return manifest


def _add_secrets(archive: zipfile.ZipFile) -> list[str]:
    """Add the stack's secrets, except server passwords: a new home has its own servers."""
    paths = Home().secrets.glob("[!.]*")
    kept = sorted(path for path in paths if path.name not in SERVER_PASSWORDS.values())
    for path in kept:
        archive.writestr(SECRETS + path.name, path.read_bytes())
    return [path.name for path in kept]
