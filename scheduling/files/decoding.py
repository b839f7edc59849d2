"""A batch file's bytes as text. The client shares this, so that both number its lines alike."""

import io
import json
from typing import IO

GZIP_MARK = b"\x1f\x8b"


def as_text(stream: IO[bytes], first_bytes: bytes) -> io.TextIOWrapper:
    encoding = json.detect_encoding(first_bytes[:4])
    # Bytes that are not text survive as surrogates, and so cost only their own line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(stream, encoding, errors)
