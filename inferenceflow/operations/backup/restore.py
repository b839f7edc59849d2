"""Restoring a backup into an empty database and an empty storage."""

import time
import zipfile
from pathlib import Path

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.core.management import call_command
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.utils import timezone

from billing.errors import ConflictError, DomainError
from inferenceflow.operations.backup import dumps
from inferenceflow.operations.backup.archive import DATABASE, FILES, SECRETS, Manifest, open_archive
from inferenceflow.stack.home import Home, read_env, write_env, write_private
from inferenceflow.stack.servers import DJANGO_KEY
from scheduling.dispatcher import requeueing
from scheduling.models import Lease, Request, StoredFile, Worker
from workers.messages import WorkerState


def restore_backup(path: Path) -> Manifest:
    with open_archive(path) as (archive, manifest):
        _require_empty()
        _require_compatible(manifest)
        _load(archive, manifest)
        if settings.LOCAL_STACK:
            _restore_secrets(archive, manifest)
    call_command("migrate", interactive=False, skip_checks=True, verbosity=0)
    _fence_old_workers()
    lost = StoredFile.objects.filter(storage_name__in=manifest.lost_files)
    lost.update(storage_name="", deleted_at=timezone.now())
    return manifest


def _require_empty() -> None:
    fix = "restore into a new INFERENCEFLOW_HOME, or name an empty one in"
    if connection.introspection.table_names():
        raise ConflictError(f"The database is not empty: {fix} DATABASE_URL.")
    if _holds_files(""):
        raise ConflictError(f"The storage is not empty: {fix} STORAGE_ROOT.")


def _holds_files(folder: str) -> bool:
    try:
        folders, files = default_storage.listdir(folder)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise DomainError(f"The storage cannot be read ({error.strerror}).") from error
    inner = (f"{folder}{name}/" for name in folders if name != "lost+found")
    return bool(files) or any(map(_holds_files, inner))


def _require_compatible(manifest: Manifest) -> None:
    if manifest.postgres_major > dumps.server_major():
        raise DomainError(
            f"The backup is of PostgreSQL {manifest.postgres_major}, and this server is"
            f" {dumps.server_major()}: restore it into that version or a later one."
        )
    if not set(manifest.migrations) <= set(MigrationLoader(None).disk_migrations):
        raise DomainError(
            f"A later release, {manifest.release}, wrote this backup: restore it with that one."
        )


def _load(archive: zipfile.ZipFile, manifest: Manifest) -> None:
    """Restore the files, then the database in one transaction. A failure leaves both empty."""
    try:
        for name in manifest.files:
            with archive.open(FILES + name) as source:
                default_storage.save(name, File(source))
        with archive.open(DATABASE) as source:
            dumps.load(source)
    except BaseException as error:
        for name in manifest.files:
            default_storage.delete(name)
        if isinstance(error, OSError):
            raise DomainError(f"The files cannot be stored ({error.strerror}).") from error
        raise


def _restore_secrets(archive: zipfile.ZipFile, manifest: Manifest) -> None:
    home = Home()
    for name in manifest.secrets:
        write_private(home.secret_path(name), archive.read(SECRETS + name).decode())
    if DJANGO_KEY in manifest.secrets and (last := read_env(home.stack_env)):
        write_env(home.stack_env, last | {"SECRET_KEY": home.secret(DJANGO_KEY)})


@transaction.atomic
def _fence_old_workers() -> None:
    """Requeue leases, mark workers stopped, and advance the request and lease id sequences.

    Workers may outlive a restore, holding requests made after the backup. If those ids were reused,
    one tenant's answer could settle another's request. The sequences jump to the time in
    microseconds, which is also safe when one backup is restored twice.
    """
    requeueing.withdraw(list(Lease.objects.values_list("pk", flat=True)))
    Worker.objects.update(state=WorkerState.STOPPED)
    with connection.cursor() as cursor:
        for table in (Request._meta.db_table, Lease._meta.db_table):
            cursor.execute(
                "SELECT setval(name, greatest(nextval(name), %s))"
                " FROM pg_get_serial_sequence(%s, 'id') AS name",
                [time.time_ns() // 1000, table],
            )
