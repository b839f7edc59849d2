"""A batch file's bytes as numbered lines of text, however the file was saved."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, cast

from scheduling.files.decoding import GZIP_MARK, as_text
from scheduling.intake.errors import LineError

JSONL_ADVICE = "A batch file is JSON Lines: one whole JSON object on each line."

_SURVEY_BYTES = 2**20
_BLANKS_A_REQUEST = 4  # Far more would only keep the reader busy.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard (only gzip is read)",
    b"\xfd7zX": "compressed with xz (only gzip is read)",
    b"BZh9": "compressed with bzip2 (only gzip is read)",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class FileLimits:
    file_bytes: int
    lines: int
    line_bytes: int


class TextLine(NamedTuple):
    number: int
    text: str


def read_lines(
    stream: IO[bytes],
    limits: FileLimits,
    *,
    survey: bool = True,
    on_progress: Callable[[], None] = lambda: None,
) -> Iterator[TextLine | LineError]:
    """Each line that is not blank, or its fault. A fault of the whole file is raised.

    With `survey`, a file that is over a limit is refused before any line is given. That may take
    seconds, so it calls `on_progress` often, which may raise to stop it.
    """
    count = 0
    try:
        text = _decode(stream)
        if survey:
            _survey(text, limits, on_progress)
        for count, line in enumerate(_lines(text, limits), start=1):
            if count == 1 and isinstance(line, TextLine):
                _refuse_whole_documents(line)
            yield line
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        message = "The file is damaged or cut short: save it and upload it again."
        raise LineError("invalid_json_line", message) from error
    if count == 0:
        raise LineError("empty_file", f"The file has no requests. {JSONL_ADVICE}")


def _decode(stream: IO[bytes]) -> io.TextIOWrapper:
    if _peek(stream).startswith(GZIP_MARK):
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=stream, mode="rb"))
    start = _peek(stream)
    if kind := _OTHER_FORMATS.get(start):
        raise LineError("invalid_json_line", f"The file seems to be {kind}. {JSONL_ADVICE}", line=1)
    return as_text(stream, start)


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(4)
    stream.seek(0)
    return start


def _survey(text: io.TextIOWrapper, limits: FileLimits, on_progress: Callable[[], None]) -> None:
    """Counting bytes is quick. Only a file that may be over a limit is then read as lines."""
    size = feeds = returns = 0
    while block := cast(IO[bytes], text.buffer).read(_SURVEY_BYTES):
        on_progress()
        size += len(block)
        feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
        if size > limits.file_bytes:
            raise _too_large(limits)
    text.seek(0)
    if max(feeds, returns) >= limits.lines:
        for _ in _lines(text, limits):
            on_progress()
        text.seek(0)


def _lines(text: io.TextIOWrapper, limits: FileLimits) -> Iterator[TextLine | LineError]:
    requests = 0
    for number, start, is_too_long in _starts_of_lines(text, limits):
        content = start.strip("\ufeff\x1a \t\n\u00a0")  # Joined files keep their marks.
        if content or is_too_long:
            requests += 1
            if requests > limits.lines:
                message = f"The file has more than {limits.lines:,} requests: split it."
                raise LineError("too_many_tasks", message)
            if is_too_long:
                yield _too_long(number, content, limits)
            else:
                yield _text_line(number, content, text.encoding)
        elif number - requests > limits.lines * _BLANKS_A_REQUEST:
            raise LineError("too_many_tasks", "The file has too many blank lines: remove them.")


def _starts_of_lines(text: IO[str], limits: FileLimits) -> Iterator[tuple[int, str, bool]]:
    """Each line's number, as much of it as the limit allows, and whether it is over the limit."""
    number, total, within_line = 0, 0, False
    while piece := text.readline(limits.line_bytes + 1):
        size = len(piece) if piece.isascii() else len(piece.encode(errors="replace"))
        total += size
        if total > limits.file_bytes:
            raise _too_large(limits)
        is_rest_of_long_line, within_line = within_line, not piece.endswith("\n")
        if not is_rest_of_long_line:
            number += 1
            yield number, piece, size - (not within_line) > limits.line_bytes


def _text_line(number: int, content: str, encoding: str) -> TextLine | LineError:
    if content.isascii() or not encoding.startswith("utf-8"):
        return TextLine(number, content)
    try:
        # Half an emoji, as Java and JavaScript may write it, is no sign of another encoding.
        raw = content.encode(errors="surrogateescape")
        return TextLine(number, raw.decode(errors="surrogatepass"))
    except UnicodeError:
        message = (
            "The line is not UTF-8. The file seems to be in a legacy encoding such as "
            "Windows-1252: save it as UTF-8."
        )
        return LineError("invalid_json_line", message, line=number)


def _too_large(limits: FileLimits) -> LineError:
    message = f"Unpacked, the file has more than {limits.file_bytes:,} bytes: split it."
    return LineError("file_too_large", message)


def _too_long(number: int, start: str, limits: FileLimits) -> LineError:
    advice = f" It seems to be a JSON array. {JSONL_ADVICE}" if start.startswith("[") else ""
    message = f"The line is longer than {limits.line_bytes:,} bytes.{advice}"
    return LineError("line_too_long", message, line=number)


def _refuse_whole_documents(first: TextLine) -> None:
    """Every line of these would be a fault, and none of those would name the cause."""
    kind = {"[": "a JSON array", "[{": "a JSON array", "{": "pretty-printed JSON"}.get(first.text)
    if kind:
        command = "jq -c ." if first.text == "{" else "jq -c '.[]'"
        message = f"The file seems to be {kind}. {JSONL_ADVICE} Convert it with: {command}"
        raise LineError("invalid_json_line", message, line=first.number)
