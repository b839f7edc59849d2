"""Read a batch file as numbered lines of text, whatever its encoding, line ends or gzip."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, cast

from scheduling.files.decoding import GZIP_MARK, as_text
from scheduling.intake import oversized
from scheduling.intake.errors import LineError

JSONL_ADVICE = "A batch file is JSON Lines: one whole JSON object on each line."

_BLOCK_BYTES = 2**20
_MAX_BLANKS_PER_REQUEST = 4  # Bounds the time spent on a file of blank lines.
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


Line = TextLine | LineError


def size_of(line: Line) -> int:
    return len(line.text) if isinstance(line, TextLine) else 0


def read_lines(
    stream: IO[bytes],
    limits: FileLimits,
    *,
    precheck: bool = True,
    on_progress: Callable[[], None] = lambda: None,
) -> Iterator[Line]:
    """Yield each non-blank line, or its error. An error of the whole file is raised.

    With `precheck`, a file over a limit is refused before any line is yielded. That may take
    seconds, so `on_progress` is called often and may raise to stop it.
    """
    count = 0
    try:
        text = _decode(stream)
        if precheck:
            _precheck(text, limits, on_progress)
        for count, line in enumerate(_lines(text, limits), start=1):
            if count == 1 and isinstance(line, TextLine):
                _refuse_multiline_json(line)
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


def _precheck(text: io.TextIOWrapper, limits: FileLimits, on_progress: Callable[[], None]) -> None:
    """Raise if the file is over a limit. Lines are decoded only if a quick count is in doubt."""
    size = feeds = returns = 0
    while block := cast(IO[bytes], text.buffer).read(_BLOCK_BYTES):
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


def _lines(text: io.TextIOWrapper, limits: FileLimits) -> Iterator[Line]:
    requests = 0
    for number, start, is_too_long in _bounded_lines(text, limits):
        content = start.strip("\ufeff\x1a \t\n\u00a0")  # Joined files keep their BOMs.
        if content or is_too_long:
            requests += 1
            if requests > limits.lines:
                message = f"The file has more than {limits.lines:,} requests: split it."
                raise LineError("too_many_tasks", message)
            if is_too_long:
                yield _too_long(number, content, limits)
            else:
                yield _text_line(number, content, text.encoding)
        elif number - requests > limits.lines * _MAX_BLANKS_PER_REQUEST:
            raise LineError("too_many_tasks", "The file has too many blank lines: remove them.")


def _bounded_lines(text: IO[str], limits: FileLimits) -> Iterator[tuple[int, str, bool]]:
    """Yield each line's number, its text up to the limit, and whether it is over the limit.

    A line that an image makes too long is read to its end, and that end is added to its text.
    """
    number, total, within_line, start, end = 0, 0, False, "", ""
    while piece := text.readline(limits.line_bytes + 1):
        size = len(piece) if piece.isascii() else len(piece.encode(errors="replace"))
        total += size
        if total > limits.file_bytes:
            raise _too_large(limits)
        is_rest_of_long_line, within_line = within_line, not piece.endswith("\n")
        if not is_rest_of_long_line:
            number += 1
            is_too_long = size - (not within_line) > limits.line_bytes
            if is_too_long and within_line and oversized.has_image(piece):
                start, end = piece, ""
            else:
                yield number, piece, is_too_long
        elif start:
            end = (end + piece)[-oversized.TAIL_CHARACTERS :]
            if not within_line:
                yield number, start + end, True
                start = ""
    if start:
        yield number, start + end, True


def _text_line(number: int, content: str, encoding: str) -> Line:
    if content.isascii() or not encoding.startswith("utf-8"):
        return TextLine(number, content)
    try:
        # A lone surrogate, as Java and JavaScript may write, does not mean another encoding.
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
    if error := oversized.image_error(number, start, limits.line_bytes):
        return error
    advice = f" It seems to be a JSON array. {JSONL_ADVICE}" if start.startswith("[") else ""
    message = f"The line is longer than {limits.line_bytes:,} bytes.{advice}"
    return LineError("line_too_long", message, line=number)


def _refuse_multiline_json(first: TextLine) -> None:
    """Refuse a JSON array or pretty-printed JSON, whose line errors would not name the cause."""
    kind = {"[": "a JSON array", "[{": "a JSON array", "{": "pretty-printed JSON"}.get(first.text)
    if kind:
        command = "jq -c ." if first.text == "{" else "jq -c '.[]'"
        message = f"The file seems to be {kind}. {JSONL_ADVICE} Convert it with: {command}"
        raise LineError("invalid_json_line", message, line=first.number)
