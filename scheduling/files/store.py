"""Tenants' files, in Django's storage."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, Any, TypeVar, cast

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet, Sum
from django.utils import timezone

from billing.errors import DomainError, NotFoundError, TooLargeError
from billing.models import Tenant
from scheduling.locks import Lock, lock
from scheduling.models import Job, StoredFile

T = TypeVar("T")
R = TypeVar("R")

_TRANSFER_THREADS = ThreadPoolExecutor(8, "storage")  # Kept, since each has its own S3 client.


def save_upload(
    tenant: Tenant,
    content: "File[Any]",
    *,
    filename: str,
    expires_after: timedelta | None = None,
    purpose: str = StoredFile.Purpose.BATCH,
) -> StoredFile:
    check_file_size(content.size)
    filename = clean_filename(filename)
    file = StoredFile(tenant=tenant, purpose=purpose, filename=filename)
    with storing(file, content, expires_after=expires_after):
        require_room(tenant, file.size_bytes)
        file.save()
    return file


@contextmanager
def storing(
    file: StoredFile, content: "File[Any]", *, expires_after: timedelta | None = None
) -> Iterator[None]:
    """Store a customer's bytes, then open the transaction that saves `file` or refuses it."""
    write_content(file, content, name=file.public_id, expires_after=expires_after)
    try:
        with transaction.atomic():
            lock(Lock.SUBMISSION, file.tenant_id)  # Two uploads must not share the same room.
            yield
    except DomainError:
        default_storage.delete(file.storage_name)
        raise


def check_file_size(size_bytes: int, *, param: str = "file") -> None:
    if size_bytes > settings.MAX_FILE_BYTES:
        raise TooLargeError(
            f"The file has {size_bytes:,} bytes, and the limit is {settings.MAX_FILE_BYTES:,}: "
            "split it into several batches.",
            code="file_too_large",
            param=param,
        )


def require_room(tenant: Tenant, size_bytes: int, *, param: str | None = "file") -> None:
    """Raise if an upload is over quota. Results count but, being paid for, are never refused."""
    files = StoredFile.objects.filter(tenant=tenant).exclude(storage_name="")
    stored = _total_bytes(files)
    if stored + size_bytes > settings.MAX_STORED_BYTES:
        message = (
            f"Your files take {stored:,} of the {settings.MAX_STORED_BYTES:,} bytes that a tenant "
            "may store, which leaves no room for this one: delete some."
        )
        if in_parts := _total_bytes(files.exclude(part_of=None)):
            message += f" Of those, unfinished uploads take {in_parts:,} until they end or expire."
        if in_images := _total_bytes(files.exclude(images_of=None)):
            message += f" The decoded images of unfinished requests take {in_images:,}."
        raise TooLargeError(message, code="storage_limit_reached", param=param)


def _total_bytes(files: QuerySet[StoredFile]) -> int:
    return int(files.aggregate(total=Sum("size_bytes", default=0))["total"])


def write_content(
    file: StoredFile, content: "File[Any]", *, name: str, expires_after: timedelta | None
) -> None:
    """Store the bytes and set the size, path and expiry of `file`, which the caller saves."""
    path = f"{file.tenant_id}/{name}"
    default_storage.delete(path)  # A crashed attempt may have left a file.
    file.size_bytes = content.size
    try:
        file.storage_name = default_storage.save(path, content)
    except OSError:
        default_storage.delete(path)
        raise
    retention = timedelta(days=settings.RETENTION_DAYS)
    file.expires_at = file.created_at + min(expires_after or retention, retention)


def files_of(tenant: Tenant) -> QuerySet[StoredFile]:
    shown = StoredFile.objects.filter(tenant=tenant, part_of=None, images_of=None)
    return shown.exclude(deleted_or_expired())


def get_file(
    tenant: Tenant, public_id: str, *, lock: bool = False, param: str | None = None
) -> StoredFile:
    """The tenant's file. `param` names the request field that held the id, for the error."""
    files = files_of(tenant).select_for_update(no_key=True) if lock else files_of(tenant)
    file = files.filter(public_id=public_id).first() if public_id.isprintable() else None
    if file is None:
        message = f"There is no file {public_id[:80]!r}."
        raise NotFoundError(message, code="file_not_found", param=param)
    return file


def open_file(file: StoredFile) -> IO[bytes]:
    """Open the file's bytes. The stream stays readable even if the file is then deleted."""
    try:
        return default_storage.open(file.storage_name, "rb")
    except FileNotFoundError:
        get_file(file.tenant, file.public_id)  # Raises NotFoundError if it was just deleted.
        raise


def read_files(files: Sequence[StoredFile]) -> list[bytes]:
    """The bytes of small files that a job has yet to validate, and that are therefore kept."""

    def read(file: StoredFile) -> bytes:
        with default_storage.open(file.storage_name, "rb") as stream:
            return cast(bytes, stream.read())

    return map_in_threads(read, files)


def map_in_threads(transfer: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map`, for many small transfers, which mostly wait for a bucket or for fsync."""
    if len(items) < 2:
        return list(map(transfer, items))
    futures = [_TRANSFER_THREADS.submit(transfer, item) for item in items]
    wait(futures)  # Even after a failure, or a retry could write the same file at the same time.
    return [future.result() for future in futures]


def delete_file(tenant: Tenant, public_id: str) -> None:
    file = StoredFile.objects.filter(pk=get_file(tenant, public_id).pk)
    file.update(deleted_at=timezone.now())
    remove_bytes(file)


def purge_files() -> None:
    remove_bytes(StoredFile.objects.filter(deleted_or_expired()))


def deleted_or_expired(path: str = "") -> Q:
    """A filter for deleted or expired files. `path` is a lookup prefix, like "output_file__"."""
    deleted = Q((f"{path}deleted_at__isnull", False))
    return deleted | Q((f"{path}expires_at__lte", timezone.now()))


def remove_bytes(files: QuerySet[StoredFile]) -> None:
    """Delete the files from storage, except those that a job has yet to validate."""
    readers = Job.objects.filter(
        input_file=OuterRef("pk"), status__in=Job.ACTIVE, validated_at=None
    )
    unread = files.exclude(storage_name="").exclude(Exists(readers))
    for file in unread[:1000]:
        with transaction.atomic():
            # `submit_job` holds this row lock until its job commits, so check again under it.
            row = StoredFile.objects.filter(pk=file.pk)
            row.select_for_update(no_key=True).get()
            if unread.filter(pk=file.pk).exists():
                default_storage.delete(file.storage_name)
                row.update(storage_name="")


def clean_filename(filename: str) -> str:
    return "".join(filter(str.isprintable, filename))[-255:] or "upload"
