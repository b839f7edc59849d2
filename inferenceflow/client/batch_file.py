"""The batch file that `run` uploads. Only the service validates: invalid lines pass unchanged."""

import codecs
import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import openai

from inferenceflow.client.batches import endpoints_of
from inferenceflow.client.errors import ClientError
from inferenceflow.tables.endpoints import body_of, endpoint_of
from inferenceflow.tables.outcomes import parse_object
from inferenceflow.tables.task import EMBEDDINGS
from scheduling.files.decoding import GZIP_MARK, as_text


@dataclass(frozen=True)
class Line:
    number: int
    raw: bytes

    def request(self) -> dict[str, Any]:
        """Parse the line's request, which is empty if the line is not a JSON object."""
        return parse_object(self.raw.removeprefix(codecs.BOM_UTF8))


class BatchFile:
    """A working copy of the input, since the original may be a pipe or be edited meanwhile."""

    def __init__(self, source: Path, folder: Path, *, sample: int | None = None) -> None:
        self.name = source.name
        self.path = folder / "input"
        try:
            with source.open("rb") as original, self.path.open("wb") as copy:
                _copy(_as_utf8(original), copy, sample)
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise ClientError(f"{source} cannot be read: {cause}.") from error
        if not any(self.lines()):
            raise ClientError(f"{source} is empty; give it one JSON request a line.")

    def lines(self) -> Iterator[Line]:
        with self.path.open("rb") as file:
            yield from (Line(number, raw) for number, raw in enumerate(file, 1) if raw.strip())

    def endpoint(self, client: openai.OpenAI) -> str:
        requests = map(Line.request, self.lines())
        return endpoint_of(requests, model_embeds=lambda: self._model_embeds(client))

    def _model_embeds(self, client: openai.OpenAI) -> bool:
        name = self.model()
        return any(m.id == name and EMBEDDINGS in endpoints_of(m) for m in client.models.list())

    def model(self) -> str | None:
        """Return the first model that any line names."""
        names = (body_of(line.request()).get("model") for line in self.lines())
        return next((name for name in names if name and isinstance(name, str)), None)

    def fill_in_model(self, name: str) -> None:
        filled = self.path.with_name("filled")
        with self.path.open("rb") as old, filled.open("wb") as new:
            for number, raw in enumerate(old, 1):
                request = Line(number, raw).request()
                if (body := body_of(request)) and "model" not in body:
                    raw = json.dumps({**request, "body": {"model": name, **body}}).encode() + b"\n"
                new.write(raw)
        filled.replace(self.path)

    def upload(self, client: openai.OpenAI) -> str:
        with self.path.open("rb") as content:
            return client.files.create(file=(self.name, content), purpose="batch").id

    def delete_upload(self, client: openai.OpenAI, upload_id: str) -> None:
        client.files.delete(upload_id)

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _as_utf8(file: io.BufferedReader) -> Iterator[bytes]:
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MARK) else file
    text = as_text(stream, stream.peek(4))
    return (line.encode(errors=text.errors or "strict") for line in text)


def _copy(lines: Iterator[bytes], copy: IO[bytes], sample: int | None) -> None:
    """Copy up to `sample` non-blank lines. Blank lines are kept, to preserve line numbers."""
    taken = 0
    for raw in lines:
        copy.write(raw)
        taken += bool(raw.strip())
        if taken == sample:
            break
