"""Public request traces: Azure's CSV and Mooncake's JSON Lines."""

import csv
import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from billing.errors import DomainError

MIN_REQUESTS = 50
_MOST_TOKENS = 10**8
_FORMATS = (
    "A trace is CSV with TIMESTAMP, ContextTokens and GeneratedTokens, or JSON Lines with "
    "timestamp (ms), input_length and output_length."
)


class TracedRequest(NamedTuple):
    at: float  # Seconds.
    input: int
    output: int


def read_trace(path: Path) -> list[TracedRequest]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise DomainError(f"{path} cannot be read: {cause}.") from None
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    requests = sorted(_parse(path, numbered)) if numbered else []
    if len(requests) < MIN_REQUESTS:
        raise DomainError(
            f"{path} has {len(requests)} requests; a simulation needs {MIN_REQUESTS}."
        )
    return requests


def _parse(path: Path, lines: list[tuple[int, str]]) -> Iterator[TracedRequest]:
    is_json = lines[0][1].lstrip().startswith("{")
    for number, line in lines if is_json else lines[1:]:
        try:
            at, input_tokens, output = _from_json(line) if is_json else _from_csv(lines[0][1], line)
            if not (0 <= input_tokens <= _MOST_TOKENS and 0 <= output <= _MOST_TOKENS):
                raise ValueError
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError, csv.Error):
            raise DomainError(f"Line {number} of {path} is not a request. {_FORMATS}") from None
        yield TracedRequest(at, max(1, input_tokens), max(1, output))


def _from_json(line: str) -> tuple[float, int, int]:
    row = json.loads(line)
    return int(row["timestamp"]) / 1000, int(row["input_length"]), int(row["output_length"])


def _from_csv(header: str, line: str) -> tuple[float, int, int]:
    row = dict(zip(_cells(header), _cells(line), strict=True))
    at = datetime.fromisoformat(row["TIMESTAMP"]).timestamp()
    return at, int(row["ContextTokens"]), int(row["GeneratedTokens"])


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line]))]
