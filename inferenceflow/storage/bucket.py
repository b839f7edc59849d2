"""Storage in an S3-compatible bucket. Like a folder, it streams and fails with `OSError`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import smart_open.s3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files import File
from storages.backends.s3 import S3Storage

_CLIENT = Config(
    connect_timeout=5,
    read_timeout=30,
    retries={"mode": "standard", "total_max_attempts": 3},
    max_pool_connections=32,
    # Many S3-compatible services refuse the checksums that Amazon's SDK would otherwise add.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class BucketStorage(S3Storage):  # type: ignore[misc]
    def get_default_settings(self) -> dict[str, Any]:
        return {
            **super().get_default_settings(),
            "client_config": _CLIENT,
            "transfer_config": TransferConfig(use_threads=False),  # One part in memory at a time.
            "object_parameters": {"ContentType": "application/octet-stream"},  # Not the sender's.
        }

    def _open(self, name: str, mode: str = "rb") -> "File[bytes]":
        """Open a streaming reader. django-storages would first download the whole object."""
        with self._as_os_errors():
            key, client = self._normalize_name(name), self.bucket.meta.client
            return File(smart_open.s3.Reader(self.bucket_name, key, client=client), name)

    def _save(self, name: str, content: "File[Any]") -> str:
        with self._as_os_errors():
            return str(super()._save(name, content))

    def delete(self, name: str) -> None:
        """Delete an object. Unlike django-storages, treat a missing bucket as an error."""
        with suppress(FileNotFoundError), self._as_os_errors():
            self.bucket.Object(self._normalize_name(name)).delete()

    def listdir(self, name: str) -> tuple[list[str], list[str]]:
        with self._as_os_errors():
            folders, files = super().listdir(name)
        return folders, files

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        """Raise S3 errors as `OSError`. ENOENT is only for a missing key: backups skip those."""
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, OSError) as error:
            cause = error.__cause__ if isinstance(error.__cause__, ClientError) else error
            code = cause.response["Error"].get("Code") if isinstance(cause, ClientError) else None
            number = errno.ENOENT if code == "NoSuchKey" else errno.EIO
            raise OSError(number, f"bucket {self.bucket_name}: {code or cause}") from error
