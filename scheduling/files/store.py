"""Tenants' files, in Django's storage."""

from datetime import timedelta
from typing import IO, Any

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from billing.errors import NotFoundError, TooLargeError
from billing.models import Tenant
from scheduling.models import Job, StoredFile


def save_upload(
    tenant: Tenant, content: "File[Any]", *, filename: str, expires_after: timedelta | None = None
) -> StoredFile:
    if content.size > settings.MAX_FILE_BYTES:
        raise TooLargeError(
            f"The file has {content.size:,} bytes, and the limit is {settings.MAX_FILE_BYTES:,}: "
            "split it into several batches.",
            code="file_too_large",
            param="file",
        )
    file = StoredFile(tenant=tenant, purpose=StoredFile.Purpose.BATCH, filename=_clean(filename))
    write_content(file, content, name=file.public_id, expires_after=expires_after)
    file.save()
    return file


def write_content(
    file: StoredFile, content: "File[Any]", *, name: str, expires_after: timedelta | None
) -> None:
    """Store the bytes and describe them on `file`, which the caller saves afterwards."""
    path = f"{file.tenant_id}/{name}"
    default_storage.delete(path)  # What an attempt that crashed may have left.
    file.size_bytes = content.size
    try:
        file.storage_name = default_storage.save(path, content)
    except OSError:
        default_storage.delete(path)
        raise
    file.expires_at = file.created_at + expires_after if expires_after else None


def files_of(tenant: Tenant) -> QuerySet[StoredFile]:
    return StoredFile.objects.filter(tenant=tenant).exclude(_dead())


def get_file(tenant: Tenant, public_id: str, *, lock: bool = False) -> StoredFile:
    files = files_of(tenant).select_for_update(no_key=True) if lock else files_of(tenant)
    file = files.filter(public_id=public_id).first() if public_id.isprintable() else None
    if file is None:
        raise NotFoundError(f"There is no file {public_id[:80]!r}.", code="file_not_found")
    return file


def open_file(file: StoredFile) -> IO[bytes]:
    return default_storage.open(file.storage_name, "rb")


def delete_file(tenant: Tenant, public_id: str) -> None:
    file = StoredFile.objects.filter(pk=get_file(tenant, public_id).pk)
    file.update(deleted_at=timezone.now())
    _remove_bytes(file)


def remove_dead_files() -> None:
    _remove_bytes(StoredFile.objects.filter(_dead()))


def _dead() -> Q:
    return Q(deleted_at__isnull=False) | Q(expires_at__lte=timezone.now())


def _remove_bytes(files: QuerySet[StoredFile]) -> None:
    """A job that has yet to read its file keeps the bytes until a later sweep."""
    readers = Job.objects.filter(
        input_file=OuterRef("pk"), status__in=Job.ACTIVE, validated_at=None
    )
    for file in files.exclude(storage_name="").exclude(Exists(readers))[:1000]:
        default_storage.delete(file.storage_name)
        StoredFile.objects.filter(pk=file.pk).update(storage_name="")


def _clean(filename: str) -> str:
    return "".join(filter(str.isprintable, filename))[-255:] or "upload"
