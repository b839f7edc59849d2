"""The text of a file that a spreadsheet or an editor saved."""

import gzip
import json
import re
import zlib

from inferenceflow.client.errors import ClientError
from inferenceflow.output.terminal import say
from scheduling.files.decoding import GZIP_MARK

_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NON_LATIN_WORD = re.compile(rb"[\x80-\xff]{4,}")


def decode(data: bytes, encoding: str | None) -> str:
    if data.startswith(_WORKBOOK_MARKS):
        raise ClientError("It is a workbook or an archive; save the sheet as CSV.")
    try:
        data = gzip.decompress(data) if data.startswith(GZIP_MARK) else data
        encoding = encoding or _encoding_of(data)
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


def _encoding_of(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    if encoding == "utf-8" and _is_western_code_page(data):
        say("The file is not UTF-8, so it is read as Windows-1252; --encoding names another")
        return "windows-1252"
    return encoding


def _is_western_code_page(data: bytes) -> bool:
    """Not damaged UTF-8, nor another script, which would be sent and paid for as nonsense."""
    valid = data.decode(errors="ignore")
    stray = len(data) - len(valid.encode())
    # A few of a code page's pairs, such as ß before a closing quote, are UTF-8 by chance.
    whole = len(valid) - len(valid.encode("ascii", errors="ignore"))
    return stray > 5 * whole and stray > 2 * sum(map(len, _NON_LATIN_WORD.findall(data)))
