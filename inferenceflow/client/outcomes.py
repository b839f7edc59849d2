"""Downloads a finished batch's outcomes, and puts them in the order of its input."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import openai
from openai.types import Batch

from inferenceflow.client.batch_file import Line
from inferenceflow.tables.outcomes import parse_object

Exchange = tuple[dict[str, Any], bytes]  # A request, and the line of its outcome.


def download(client: openai.OpenAI, batch: Batch, folder: Path) -> list[Path]:
    paths: list[Path] = []
    for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
        paths.append(folder / f"result-{len(paths)}")
        with client.files.with_streaming_response.content(file_id) as response:
            response.stream_to_file(paths[-1])
    return paths


def lines_of(results: list[Path]) -> Iterator[bytes]:
    for path in results:
        with path.open("rb") as lines:
            yield from (raw.rstrip() + b"\n" for raw in lines if raw.strip())


def in_input_order(requests: Iterable[Line], results: list[Path]) -> Iterator[Exchange]:
    """Yield each request with its outcome. They are joined in SQLite, so memory stays small."""
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE outcomes (key TEXT, raw BLOB)")
        rows = ((_outcome_key(raw), raw) for raw in lines_of(results))
        database.executemany("INSERT INTO outcomes VALUES (?, ?)", rows)
        database.execute("CREATE INDEX by_key ON outcomes (key)")
        for line in requests:
            request = line.request()
            by_number, by_id = f"line {line.number}", _id_key(request.get("custom_id"))
            if raw := _take(database, by_number) or _take(database, by_id):
                yield request, raw
        # No outcome should be left over, but one that was paid for is never dropped.
        yield from (({}, raw) for (raw,) in database.execute("SELECT raw FROM outcomes"))


def _take(database: sqlite3.Connection, key: str) -> bytes | None:
    query = "SELECT rowid, raw FROM outcomes WHERE key = ? LIMIT 1"
    rowid, raw = database.execute(query, [key]).fetchone() or (None, None)
    if raw:
        database.execute("DELETE FROM outcomes WHERE rowid = ?", [rowid])
    return raw


def _outcome_key(raw: bytes) -> str:
    """Key by `custom_id`, or an invalid line by number: its id may be missing or reused."""
    outcome = parse_object(raw)
    number = (outcome.get("error") or {}).get("line")
    return f"line {number}" if number else _id_key(outcome.get("custom_id"))


def _id_key(custom_id: object) -> str:
    return json.dumps(str(custom_id))
