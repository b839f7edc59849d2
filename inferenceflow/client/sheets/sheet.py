"""Reads a CSV or text file as rows, and turns them into requests."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferenceflow.client.batch_file import DEFAULT_ENDPOINT, parse_object
from inferenceflow.client.errors import ClientError
from inferenceflow.client.sheets.decoding import decode
from inferenceflow.client.sheets.layout import find_layout, is_blank
from inferenceflow.client.sheets.prompt import bind
from inferenceflow.output.terminal import say

_CSV_SUFFIXES = (".csv", ".tsv", ".tab")
_OTHER_SUFFIXES = (".txt", ".xlsx", ".xls", ".ods")  # Workbooks, only to be told to save as CSV.


def is_sheet(source: Path, template: str | None) -> bool:
    """Whether the file is read as CSV or text, rather than as JSON requests."""
    if template is not None:
        return True
    if _suffix(source) not in (*_CSV_SUFFIXES, *_OTHER_SUFFIXES):
        return False
    with contextlib.suppress(OSError), source.open("rb") as file:
        # Without its zeros, UTF-16 reads as ASCII.
        return not (source.is_file() and b'"custom_id":' in file.read(2**16).replace(b"\0", b""))
    return True


@dataclass(frozen=True)
class Row:
    number: int  # As a spreadsheet counts.
    cells: list[str]
    prompt: str | None = None  # None for a row that is not sent.

    @property
    def custom_id(self) -> str:
        return f"row-{self.number}"


class Sheet:
    """A working copy of the input, since the original may be a pipe or be edited meanwhile."""

    def __init__(
        self,
        source: Path,
        folder: Path,
        *,
        template: str | None,
        encoding: str | None = None,
        sample: int | None = None,
    ) -> None:
        self._path, self._sample = folder / "sheet", sample
        is_csv = _suffix(source) in _CSV_SUFFIXES
        if template is None:
            template = "" if is_csv else "{text}"
        try:
            self._path.write_bytes(decode(source.read_bytes(), encoding).encode())
            self.layout = find_layout(self._path, template, is_csv=is_csv)
            self._prompt = bind(template, self.layout.header)
            self.width = self._check_rows()
        except OSError as error:
            raise ClientError(f"{source} cannot be read: {error.strerror}.") from error
        except ClientError as error:
            raise ClientError(f"{source}: {error}") from error

    def rows(self) -> Iterator[Row]:
        """Yield every row, including titles and the header, until the sample is complete."""
        sent, header = 0, self.layout.header
        for number, cells in enumerate(self.layout.rows(self._path), 1):
            padded = cells + [""] * (len(header) - len(cells))
            is_data = number > self.layout.header_row
            if not is_data or is_blank([padded[index] for index in self._prompt.columns]):
                yield Row(number, cells)
                continue
            yield Row(number, cells, self._prompt.fill(padded))
            if (sent := sent + 1) == self._sample:
                break

    def write_requests(self, path: Path, *, system: str | None, parameters: dict[str, Any]) -> None:
        """Write a line per row, blank if unsent, so that an error's line number is its row's."""
        opening = [{"role": "system", "content": system}] if system else []
        with path.open("w", encoding="ascii") as file:
            for row in self.rows():
                if row.prompt is not None:
                    messages = [*opening, {"role": "user", "content": row.prompt}]
                    head = {"custom_id": row.custom_id, "method": "POST", "url": DEFAULT_ENDPOINT}
                    file.write(json.dumps(head | {"body": {"messages": messages, **parameters}}))
                file.write("\n")

    def _check_rows(self) -> int:
        """Reject an unusable sheet, warn of odd rows, and return the width of the widest row."""
        header, header_row = self.layout.header, self.layout.header_row
        width, has_prompts, empty, overlong = len(header), False, [], []
        for row in itertools.islice(self.rows(), header_row, None):
            has_prompts |= row.prompt is not None
            if row.prompt is None and not is_blank(row.cells):
                empty.append(row.number)
            if not is_blank(row.cells[len(header) :]):
                overlong.append(row.number)
                width = max(width, len(row.cells))
        if not has_prompts:
            raise ClientError("It has no row with text to send.")
        if parse_object("".join(next(self.rows()).cells).encode()).keys() >= {"custom_id", "body"}:
            raise ClientError("It holds whole requests as JSON; run it without --prompt.")
        if header_row > 1:
            say(f"The header is taken to be row {header_row}")
        if empty:
            say(f"Not sent, since the prompt's columns are empty: {_listing(empty)}")
        if overlong:
            say(f"Wider than the header, so a separator may lack quotes: {_listing(overlong)}")
        return width


def _suffix(source: Path) -> str:
    return Path(source.name.lower().removesuffix(".gz")).suffix


def _listing(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if numbers[5:] else ""
    return f"row{'s' if numbers[1:] else ''} {', '.join(map(str, numbers[:5]))}{more}"
