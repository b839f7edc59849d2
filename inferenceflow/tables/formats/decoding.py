"""Decodes a file that a spreadsheet or an editor saved, a chunk at a time."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.table import Warn

_UTF_16_AND_32 = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_SUPPORTED = ("utf-8", "utf-8-sig", *_UTF_16_AND_32, "cp1252")
# When chardet is sure of one of these it lists no other, so the file is refused, not misread.
# Single-byte code pages cannot be among them: it takes a French "à" for a Russian word.
_REFUSED = ("cp932", "cp949", "gb18030", "big5")
# What another script, or damaged UTF-8, looks like in Windows-1252. Nobody should pay to run that.
_MOJIBAKE = re.compile(rb"[\xc0-\xff]{4}|\xc3[\xa0-\xbf]")
_CHUNK_BYTES = 2**17
_END_OF_FILE = "\x1a"  # DOS's mark.


def decode(source: Path, target: Path, encoding: str | None, warn: Warn) -> None:
    """Copy the text as UTF-8."""
    encoding, lines = encoding or _detect_encoding(source, warn), 1
    try:
        "".encode(encoding)  # Refuses a codec that is not for text, such as hex.
        with target.open("w", encoding="utf-8", newline="") as file:
            last = ""
            for number, text in enumerate(codecs.iterdecode(_chunks(source), encoding)):
                file.write(last)
                last = text if number else text.removeprefix("\ufeff")
                lines += text.count("\n")
            file.write(last.removesuffix(_END_OF_FILE))
    except LookupError:
        raise TableError(f"The encoding {encoding} is unknown; give one such as cp1251.") from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            lines += error.object.count(b"\n", 0, error.start)
        raise TableError(
            f"Line {lines} is not {encoding} text; save the file as UTF-8.",
            hint="Or give --encoding.",
        ) from None


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _detect_encoding(path: Path, warn: Warn) -> str:
    """Return chardet's likeliest supported encoding, or UTF-8, whose error names the line."""
    first_accent = next((n for n, chunk in enumerate(_chunks(path)) if not chunk.isascii()), 0)
    with path.open("rb") as file:
        file.seek(first_accent * _CHUNK_BYTES)
        # The end-of-file mark would make a short file binary.
        sample = file.read(2 * _CHUNK_BYTES + 1).removesuffix(_END_OF_FILE.encode())
    found = chardet.detect_all(
        sample,
        max_bytes=2 * _CHUNK_BYTES,
        include_encodings=_SUPPORTED + _REFUSED,
        compat_names=False,
    )
    encoding = next((each["encoding"] for each in found if each["encoding"] in _SUPPORTED), "utf-8")
    if encoding == "cp1252" and not sample.isascii():
        if any(map(_MOJIBAKE.search, _chunks(path))):
            return "utf-8"
        warn("The file is not UTF-8, so it is read as Windows-1252; --encoding names another")
    return encoding
