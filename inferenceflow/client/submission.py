"""Creates a batch from a file, or finds a usable one from an earlier run of the same command."""

import contextlib
import hashlib
import json
import time
import uuid
from typing import Any

import openai
from openai.types import Batch

from inferenceflow.client.batch_file import BatchFile
from inferenceflow.client.batches import UNFINISHED, extension
from inferenceflow.stack.home import Home, write_private

_DIGEST_KEY = "inferenceflow_run"
_MAX_AGE_SECONDS = 8 * 24 * 3600  # Of an unfinished batch: the longest completion window + 1 day.


class Submission:
    def __init__(
        self, client: openai.OpenAI, file: BatchFile, *, window: str, options: dict[str, Any]
    ) -> None:
        self._client = client
        self._file = file
        self._window: Any = window  # The SDK's types know only "24h".
        self._options = options
        identity = json.dumps([file.digest(), window, options], sort_keys=True)
        self._digest = hashlib.sha256(identity.encode()).hexdigest()
        # Holds the id until the results are fetched, so a finished batch is not paid for twice.
        self._id_file = Home().path / "uncollected" / self._digest

    def find(self) -> Batch | None:
        with contextlib.suppress(OSError, openai.NotFoundError):
            batch = self._client.batches.retrieve(self._id_file.read_text())
            if batch.status in (*UNFINISHED, "completed", "expired"):
                for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
                    self._client.files.retrieve(file_id)  # Without its results it is of no use.
                return batch
        for batch in self._client.batches.list(limit=100):
            if batch.created_at < time.time() - _MAX_AGE_SECONDS:
                break
            if (
                batch.status in UNFINISHED
                and (batch.metadata or {}).get(_DIGEST_KEY) == self._digest
                and not extension(batch).get("retry_of")  # It has the metadata, but not every line.
            ):
                return batch
        return None

    def create(self) -> Batch:
        upload_id = self._file.upload(self._client)
        endpoint: Any = self._file.endpoint(self._client)
        try:
            batch = self._client.batches.create(
                input_file_id=upload_id,
                endpoint=endpoint,
                completion_window=self._window,
                metadata={_DIGEST_KEY: self._digest},
                extra_body=self._options,
                extra_headers={"Idempotency-Key": uuid.uuid4().hex},
            )
        except openai.BadRequestError:
            self._file.delete_upload(self._client, upload_id)
            raise
        with contextlib.suppress(OSError):  # A client needs no home.
            Home().path.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_private(self._id_file, batch.id)
        return batch

    def mark_collected(self) -> None:
        with contextlib.suppress(OSError):
            self._id_file.unlink()
