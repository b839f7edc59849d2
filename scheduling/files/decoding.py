"""Decode a batch file. The client uses this too, so that both number its lines alike."""

import io
import json
from typing import IO

GZIP_MARK = b"\x1f\x8b"


def as_text(stream: IO[bytes], first_bytes: bytes) -> io.TextIOWrapper:
    encoding = json.detect_encoding(first_bytes[:4])
    # Invalid bytes are kept as surrogates, so they fail only their own line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(stream, encoding, errors)
