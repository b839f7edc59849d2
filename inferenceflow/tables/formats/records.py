"""JSON records: one object a line, or one array of objects."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.outcomes import parse_object
from inferenceflow.tables.results import Results
from inferenceflow.tables.table import Row, Table, as_json

_MAX_KEYS = 10_000
_decode = json.JSONDecoder(strict=False).decode


class RecordTable(Table):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.format = "json" if _first_line(path).startswith("[") else "jsonl"
        if self.format == "json":
            _rewrite_as_lines(path)
        keys: dict[str, Any] = {}
        for _, record, _ in self._records():
            keys.update(dict.fromkeys(record))
            if len(keys) > _MAX_KEYS:
                raise TableError(f"Its records have more than {_MAX_KEYS:,} different keys.")
        if not keys:
            raise TableError("It has no records.")
        self.columns = list(keys)

    def rows(self, only: Collection[int] | None = None) -> Iterator[Row]:
        for number, record, line in self._records():
            yield Row(number, [record.get(key) for key in self.columns], line)

    def _records(self) -> Iterator[tuple[int, dict[str, Any], str]]:
        unit = "Item" if self.format == "json" else "Line"
        with self._path.open(encoding="utf-8") as file:
            for number, raw in enumerate(file, 1):
                # Files that were joined keep their byte order marks.
                if line := raw.removeprefix("\ufeff").strip():
                    yield number, _record(line, f"{unit} {number}"), line


def first_record(path: Path) -> dict[str, Any]:
    return parse_object(_first_line(path).encode())


def _first_line(path: Path) -> str:
    with path.open(encoding="utf-8") as file:
        return next(filter(None, map(str.strip, file)), "")


def _record(line: str, place: str) -> dict[str, Any]:
    try:
        record = _decode(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise TableError(f"{place} is not JSON ({cause}); give one object a line.") from None
    if not isinstance(record, dict):
        raise TableError(f'{place} is not a JSON object, such as {{"text": "Hello"}}.')
    return record


def _rewrite_as_lines(path: Path) -> None:
    try:
        items = _decode(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise TableError(f"It is neither one JSON array nor one object a line: {error}.") from None
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{as_json(item)}\n" for item in items)


def write(results: Results, file: IO[str], *, as_array: bool) -> None:
    if not as_array:
        file.writelines(f"{line}\n" for line in _lines(results))
        return
    file.write("[")
    file.writelines(f"{',' if n else ''}\n{line}" for n, line in enumerate(_lines(results)))
    file.write("\n]\n")


def _lines(results: Results) -> Iterator[str]:
    table, new_names = results.table, results.new_names
    names = table.unique_columns()
    for row, values in results.data_rows():
        added = dict(zip(new_names, values, strict=True))
        if isinstance(table, RecordTable):
            # The record's own text is kept, so no number is rounded and no missing key is added.
            opening = row.original[:-1].rstrip()
            yield f"{opening}{'' if opening == '{' else ', '}{as_json(added)[1:]}"
        else:
            cells = [None if cell != cell else cell for cell in table.padded(row.cells)]  # NaN.
            yield as_json(dict(zip(names, cells, strict=True)) | added)
