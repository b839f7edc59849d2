"""Decodes a file that a spreadsheet or an editor saved."""

import gzip
import re
import zlib

import chardet

from inferenceflow.client.errors import ClientError
from inferenceflow.output.terminal import say
from scheduling.files.decoding import GZIP_MARK

_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_UTF_16_AND_32 = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_SUPPORTED = ("utf-8", "utf-8-sig", *_UTF_16_AND_32, "cp1252")
# When chardet is sure of one of these it lists no other, so the file is refused, not misread.
# Single-byte code pages cannot be among them: it takes a French "à" for a Russian word.
_REFUSED = ("cp932", "cp949", "gb18030", "big5")
# What another script, or damaged UTF-8, looks like in Windows-1252. Nobody should pay to run that.
_MOJIBAKE = re.compile(rb"[\xc0-\xff]{4}|\xc3[\xa0-\xbf]")


def decode(data: bytes, encoding: str | None) -> str:
    if data.startswith(_WORKBOOK_MARKS):
        raise ClientError("It is a workbook or an archive; save the sheet as CSV.")
    try:
        data = gzip.decompress(data) if data.startswith(GZIP_MARK) else data
        encoding = encoding or _detect_encoding(data)
        return data.decode(encoding).removeprefix("\ufeff").removesuffix("\x1a")
    except (OSError, EOFError, zlib.error) as error:
        raise ClientError(f"It cannot be unpacked: {error}.") from error
    except LookupError:
        raise ClientError(f"--encoding {encoding} is unknown; give one such as cp1251.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ClientError(
            f"Line {line} is not {encoding} text; save the file as UTF-8, or give --encoding."
        ) from None


def _detect_encoding(data: bytes) -> str:
    """Return chardet's likeliest supported encoding, or UTF-8, whose error names the line."""
    data = data.removesuffix(b"\x1a")  # DOS's end-of-file mark would make a short file binary.
    found = chardet.detect_all(
        data, max_bytes=len(data) + 1, include_encodings=_SUPPORTED + _REFUSED, compat_names=False
    )
    encoding = next((each["encoding"] for each in found if each["encoding"] in _SUPPORTED), "utf-8")
    if encoding == "cp1252":
        if _MOJIBAKE.search(data):
            return "utf-8"
        say("The file is not UTF-8, so it is read as Windows-1252; --encoding names another")
    return encoding
