"""Puts images and PDFs into requests: within the line where they fit, and else by a file's id."""

import base64
import hashlib
import mimetypes
from collections.abc import Callable

from inferenceflow.tables.images import ImageFile
from inferenceflow.tables.schema import Json, well_formed


class Attacher:
    """Names each file by its digest alone. Such requests are not sent: they identify a batch."""

    def parts(self, content: list[str | ImageFile]) -> list[Json]:
        """Return the content parts of one request."""
        return [
            {"type": "text", "text": each} if isinstance(each, str) else self._part(each)
            for each in content
        ]

    def _part(self, image: ImageFile) -> Json:
        name = well_formed(image.name)
        source = self._source(name, image.read())
        return {"type": "file", "file": {"filename": name} | source}

    def _source(self, name: str, content: bytes) -> Json:
        return {"sha256": hashlib.sha256(content).hexdigest()}


class Uploader(Attacher):
    """Uploads a file by itself if its line or the batch file is full, or if it comes again.

    `line_bytes` and `file_bytes` are the service's limits, of which images take up to half.
    `upload` takes a file's name and bytes, and returns its id.
    """

    def __init__(
        self, upload: Callable[[str, bytes], str], *, line_bytes: int, file_bytes: int
    ) -> None:
        self._upload, self._line_bytes = upload, line_bytes
        self._line_room, self._file_room = 0, file_bytes // 2
        self._file_ids: dict[bytes, str | None] = {}  # By digest. None for one that went inline.

    def parts(self, content: list[str | ImageFile]) -> list[Json]:
        self._line_room = self._line_bytes // 2
        return super().parts(content)

    def _source(self, name: str, content: bytes) -> Json:
        digest, size = hashlib.sha256(content).digest(), len(content) * 4 // 3
        if digest not in self._file_ids and size <= min(self._line_room, self._file_room):
            self._file_ids[digest] = None
            self._line_room -= size
            self._file_room -= size
            media_type = mimetypes.guess_type(f"/{name}")[0] or "application/octet-stream"
            return {"file_data": f"data:{media_type};base64,{base64.b64encode(content).decode()}"}
        if not self._file_ids.get(digest):
            self._file_ids[digest] = self._upload(name or "image", content)
        return {"file_id": self._file_ids[digest]}
