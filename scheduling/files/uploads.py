"""Uploads: files that are sent in parts, so that a broken connection loses only one part.

A part is a `StoredFile` that expires with its upload. It therefore counts toward the storage limit,
and is backed up and purged, like any other file.
"""

import base64
import hashlib
import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import IO, Any

from django.conf import settings
from django.core.files import File
from django.core.files.uploadedfile import TemporaryUploadedFile
from django.db import transaction
from django.utils import timezone

from billing.errors import (
    ConflictError,
    DomainError,
    LimitReachedError,
    NotFoundError,
    TooLargeError,
)
from billing.models import Tenant
from scheduling.files import store
from scheduling.locks import Lock, lock
from scheduling.models import StoredFile, Upload

MAX_PART_BYTES = 64 * 2**20
MAX_PARTS = 10_000
MAX_PENDING_UPLOADS = 1000
PART_TOO_LARGE = f"A part is at most {MAX_PART_BYTES:,} bytes: send smaller parts."

_BLOCK_BYTES = 2**20
_KEPT_AFTER_EXPIRY = timedelta(days=1)  # So that a late call is told what became of its upload.


@transaction.atomic
def create_upload(
    tenant: Tenant,
    *,
    filename: str,
    size_bytes: int,
    expires_after: timedelta | None = None,
    purpose: str = StoredFile.Purpose.BATCH,
) -> Upload:
    store.check_file_size(size_bytes, param="bytes")
    lock(Lock.SUBMISSION, tenant.pk)
    store.require_room(tenant, size_bytes, param="bytes")
    now = timezone.now()
    pending = tenant.uploads.filter(file=None, cancelled_at=None, expires_at__gt=now)
    if pending.count() >= MAX_PENDING_UPLOADS:
        raise LimitReachedError(
            f"A tenant has at most {MAX_PENDING_UPLOADS:,} pending uploads: complete or cancel "
            "some, or wait for them to expire.",
            code="too_many_uploads",
        )
    return tenant.uploads.create(
        filename=store.clean_filename(filename),
        size_bytes=size_bytes,
        purpose=purpose,
        file_expires_after=expires_after,
        created_at=now,
        expires_at=now + timedelta(seconds=settings.UPLOAD_LIFETIME_SECONDS),
    )


def get_upload(tenant: Tenant, public_id: str) -> Upload:
    upload = tenant.uploads.filter(public_id=public_id).first() if public_id.isprintable() else None
    if upload is None:
        raise NotFoundError(f"There is no upload {public_id[:80]!r}.", code="upload_not_found")
    return upload


def require_pending(upload: Upload) -> None:
    if upload.status != Upload.Status.PENDING:
        raise ConflictError(
            f"{upload} is {upload.status}, and can no longer change: create a new upload.",
            code=f"upload_{upload.status}",
        )


def add_part(upload: Upload, content: "File[Any]") -> StoredFile:
    """Store a part. A repeated call stores a second one, which `complete_upload` then discards."""
    if content.size > MAX_PART_BYTES:
        raise TooLargeError(PART_TOO_LARGE, code="part_too_large", param="data")
    require_pending(upload)
    part = _new_file(upload, public_id=f"part_{secrets.token_hex(12)}", part_of=upload)
    with store.storing(part, content):
        require_pending(_lock(upload))
        if upload.parts.count() >= MAX_PARTS:
            message = f"An upload has at most {MAX_PARTS:,} parts: send larger ones."
            raise LimitReachedError(message, code="too_many_parts")
        store.require_room(upload.tenant, part.size_bytes, param="data")
        part.expires_at = upload.expires_at
        part.save()
    return part


def complete_upload(upload: Upload, part_ids: Sequence[str], *, md5: str = "") -> Upload:
    """Join the named parts into a file, and delete all parts. A repeated call changes nothing."""
    digest = hashlib.sha256(" ".join(part_ids).encode()).hexdigest()
    try:
        require_pending(upload)
        _make_file(upload, _parts_in_order(upload, part_ids), digest, md5)
    except DomainError:
        upload.refresh_from_db()  # Another call may have ended it, and deleted its parts.
        if upload.parts_digest != digest:
            require_pending(upload)
            raise
    store.remove_bytes(upload.parts.all())
    return upload


def cancel_upload(upload: Upload) -> Upload:
    """Cancel an upload, and delete its parts. One that was cancelled or has expired stays so."""
    with transaction.atomic():
        if _lock(upload).status in (Upload.Status.PENDING, Upload.Status.COMPLETED):
            require_pending(upload)
            upload.cancelled_at = timezone.now()
            upload.save()
        upload.parts.update(deleted_at=timezone.now())
    store.remove_bytes(upload.parts.all())
    return upload


def forget_old_uploads() -> None:
    """Delete the rows of old uploads, and of their parts once the sweep has removed the bytes."""
    old = Upload.objects.filter(expires_at__lt=timezone.now() - _KEPT_AFTER_EXPIRY)
    parts = StoredFile.objects.filter(part_of__in=old, storage_name="")
    StoredFile.objects.filter(pk__in=parts[:MAX_PARTS]).delete()
    Upload.objects.filter(pk__in=old.filter(parts=None)[:MAX_PENDING_UPLOADS]).delete()


def _parts_in_order(upload: Upload, part_ids: Sequence[str]) -> list[StoredFile]:
    unused = {part.public_id: part for part in upload.parts.filter(deleted_at=None)}
    parts = []
    for part_id in part_ids:
        if part_id not in unused:
            message = f"{part_id[:80]!r} is not a part of {upload}, or is named twice."
            raise DomainError(message, code="invalid_part", param="part_ids")
        parts.append(unused.pop(part_id))
    if (size := sum(part.size_bytes for part in parts)) != upload.size_bytes:
        raise DomainError(
            f"These parts have {size:,} bytes, but the upload was created for "
            f"{upload.size_bytes:,}: send and name every part.",
            code="size_mismatch",
            param="part_ids",
        )
    return parts


def _make_file(upload: Upload, parts: Sequence[StoredFile], parts_digest: str, md5: str) -> None:
    """Store the file. It needs no room of its own, since it takes the place of its parts."""
    file = _new_file(upload)
    with TemporaryUploadedFile("upload", None, upload.size_bytes, None) as content:
        _check_md5(md5, _join(parts, content))
        with store.storing(file, content, expires_after=upload.file_expires_after):
            require_pending(_lock(upload))
            file.save()
            upload.file, upload.parts_digest = file, parts_digest
            upload.save()
            upload.parts.update(deleted_at=timezone.now())


def _join(parts: Sequence[StoredFile], target: IO[bytes]) -> bytes:
    """Copy the parts to `target`, and return the MD5 of the whole."""
    md5 = hashlib.md5(usedforsecurity=False)
    for part in parts:
        with store.open_file(part) as source:
            while block := source.read(_BLOCK_BYTES):
                md5.update(block)
                target.write(block)
    target.seek(0)
    return md5.digest()


def _check_md5(stated: str, real: bytes) -> None:
    if stated and stated.lower() != real.hex() and stated != base64.b64encode(real).decode():
        raise DomainError(
            f"The MD5 of these parts is {real.hex()}: check their order, or send them again.",
            code="md5_mismatch",
            param="md5",
        )


def _new_file(upload: Upload, **fields: Any) -> StoredFile:
    purpose = upload.purpose
    return StoredFile(tenant=upload.tenant, purpose=purpose, filename=upload.filename, **fields)


def _lock(upload: Upload) -> Upload:
    upload.refresh_from_db(from_queryset=Upload.objects.select_for_update(no_key=True))
    return upload
