"""Looks up a table's outcomes by row. They are held in SQLite, so memory stays small."""

import functools
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

_ROW_ID = re.compile(r"row-([0-9]{1,15})")


def custom_id(row_number: int) -> str:
    return f"row-{row_number}"


def parse_object(raw: bytes) -> dict[str, Any]:
    # The slower parser accepts lone surrogates and raw control characters, as the service does.
    for decode in (msgspec.json.decode, functools.partial(json.loads, strict=False)):
        try:
            value = decode(raw)
        except (ValueError, RecursionError):
            continue
        return value if isinstance(value, dict) else {}
    return {}


class Outcomes:
    def __init__(self, lines: Iterable[bytes]) -> None:
        """Take the lines of result files, in any order. A row's last line wins, as for a retry."""
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE outcomes (number INTEGER PRIMARY KEY, raw BLOB)")
        self._database.executemany("REPLACE INTO outcomes VALUES (?, ?)", _numbered(lines))

    def of_row(self, number: int) -> dict[str, Any] | None:
        query = "SELECT raw FROM outcomes WHERE number = ?"
        found = self._database.execute(query, [number]).fetchone()
        return parse_object(found[0]) if found else None

    def close(self) -> None:
        self._database.close()


def _numbered(lines: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    for raw in lines:
        outcome = parse_object(raw)
        if match := _ROW_ID.fullmatch(outcome.get("custom_id") or ""):
            yield int(match[1]), raw
        elif number := (outcome.get("error") or {}).get("line"):  # An invalid line may lack its id.
            yield number, raw
