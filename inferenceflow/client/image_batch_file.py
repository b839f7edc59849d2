"""The batch file of a table with images, whose bytes are added only as it is uploaded."""

from functools import partial
from pathlib import Path

import openai

from inferenceflow.client.batch_file import BatchFile
from inferenceflow.client.table_file import as_client_errors
from inferenceflow.output.terminal import say
from inferenceflow.tables.attaching import Uploader
from inferenceflow.tables.batch import TableBatch

_LIMITS = {"line_bytes": 8 * 2**20, "file_bytes": 2**30}  # A service's defaults.
_FILES_PER_NOTICE = 100


class ImageBatchFile(BatchFile):
    """Its own lines have only the images' digests, which are enough to recognise the batch."""

    def __init__(self, source: Path, folder: Path, table: TableBatch) -> None:
        super().__init__(source, folder)
        self._table = table
        self._file_ids: list[str] = []  # Of the images that were uploaded by themselves.

    def upload(self, client: openai.OpenAI) -> str:
        path = self.path.with_name("with-images")
        uploader = Uploader(partial(self._upload_image, client), **_LIMITS)
        try:
            with as_client_errors():
                self._table.write_requests(path, model=self.model(), attacher=uploader)
            with path.open("rb") as content:
                return client.files.create(file=(self.name, content), purpose="batch").id
        finally:
            path.unlink(missing_ok=True)

    def delete_upload(self, client: openai.OpenAI, upload_id: str) -> None:
        for file_id in (upload_id, *self._file_ids):
            client.files.delete(file_id)

    def _upload_image(self, client: openai.OpenAI, name: str, content: bytes) -> str:
        self._file_ids.append(client.files.create(file=(name, content), purpose="vision").id)
        if len(self._file_ids) % _FILES_PER_NOTICE == 0:
            say(f"Uploaded {len(self._file_ids):,} files")
        return self._file_ids[-1]
