"""The text of a file that a spreadsheet or an editor saved."""

import gzip
import json
import zlib

from inferenceflow.client.errors import ClientError
from inferenceflow.terminal import say
from scheduling.intake.decoding import GZIP_MARK

_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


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
    # Damaged UTF-8 still has some whole characters beyond ASCII; a code page has none.
    if encoding == "utf-8" and not data.isascii() and data.decode(errors="ignore").isascii():
        say("The file is not UTF-8, so it is read as Windows-1252; --encoding names another")
        return "windows-1252"
    return encoding
