"""Reads and writes table files. Arrow and openpyxl load only for a file that needs them."""

import contextlib
import gzip
import io
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.folders import FileList, OneFile
from inferenceflow.tables.formats import delimited, records
from inferenceflow.tables.formats.archive import Archive
from inferenceflow.tables.formats.decoding import decode
from inferenceflow.tables.images import has_image_suffix
from inferenceflow.tables.results import Results
from inferenceflow.tables.table import Table, Warn
from inferenceflow.tables.task import Task
from scheduling.files.decoding import GZIP_MARK

CONTENT_TYPES = {
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
    "jsonl": "application/jsonl",
    "json": "application/json",
    "parquet": "application/vnd.apache.parquet",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}
_ALIASES = {"tab": "tsv", "ndjson": "jsonl", "pq": "parquet"}
_NOT_WRITTEN = ("xls", "xlsm", "xlsb", "ods", "arrow", "feather")
_PARQUET_MARK, _ZIP_MARK, _OLD_OFFICE_MARK = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS = 2**20, 2**14
_REQUEST_FIELD = re.compile(rb'"custom_id"\s*:|"body"\s*:\s*\{')
_MAX_TRIED_TABLES = 5  # In an archive.
START_BYTES = 2**16


def suffix_of(name: str) -> str:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix[1:]
    return _ALIASES.get(suffix, suffix)


def output_format(name: str) -> str | None:
    """Return the format that a file's name asks for, if any."""
    if (suffix := suffix_of(name)) in _NOT_WRITTEN:
        raise TableError(f"No .{suffix} file can be written; choose {', '.join(CONTENT_TYPES)}.")
    return suffix if suffix in CONTENT_TYPES else None


def is_table(name: str, start: bytes) -> bool:
    """Whether a file that begins with these `START_BYTES` is a table, and not a batch file."""
    if start.startswith((_PARQUET_MARK, _ZIP_MARK, _OLD_OFFICE_MARK)) or has_image_suffix(name):
        return True
    if start.startswith(GZIP_MARK):
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, START_BYTES)
    start = start.replace(b"\0", b"")  # Without its zeros, UTF-16 reads as ASCII.
    if b'"custom_id":' in start:
        return False
    if suffix_of(name) in ("csv", "tsv", "txt", "parquet", "xlsx", "zip", *_NOT_WRITTEN):
        return True
    is_json = start.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith((b"{", b"["))
    return is_json and not _REQUEST_FIELD.search(start)


def open_table(
    source: IO[bytes],
    name: str,
    folder: Path,
    *,
    task: Task | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    max_bytes: int | None = None,
    warn: Warn,
) -> Table:
    """Read a table from a copy in `folder`, since the source may be a pipe or change meanwhile.

    Where a file has several possible sheets, separators or header rows, the one that has the
    task's columns is taken. `max_bytes` limits the size of the file once it is unpacked.
    """
    copy, suffix = _unpacked_copy(source, folder, max_bytes), suffix_of(name)
    with copy.open("rb") as file:
        mark = file.read(4)
    if has_image_suffix(name):
        return FileList([name.lstrip(".")], OneFile(copy), warn)
    if suffix == "zip":
        options: dict[str, Any] = {"task": task, "encoding": encoding, "sheet": sheet}
        opener = partial(open_table, max_bytes=max_bytes, **options)
        return _in_archive(Archive(copy, max_bytes=max_bytes), folder, opener, warn)
    if mark == _OLD_OFFICE_MARK:
        raise TableError("It is an old or an encrypted workbook; save it as .xlsx, unencrypted.")
    if mark == _ZIP_MARK:
        from inferenceflow.tables.formats.workbook import WorkbookTable

        fits = partial(_fits, task)
        return WorkbookTable(copy, sheet=sheet, fits=fits, max_bytes=max_bytes, warn=warn)
    if sheet is not None:
        raise TableError("It is not a workbook, so it has no sheets to choose from.")
    if mark == _PARQUET_MARK or suffix == "parquet":
        from inferenceflow.tables.formats.parquet import ParquetTable

        return ParquetTable(copy, max_bytes=max_bytes)
    text = copy.with_name("table.txt")
    decode(copy, text, encoding, warn)
    copy.unlink()
    if _holds_records(text, suffix, task):
        return records.RecordTable(text)
    if task and suffix not in ("csv", "tsv"):
        task = task.for_lines()
    return delimited.DelimitedTable(text, suffix, fits=partial(_fits, task), warn=warn)


def _in_archive(archive: Archive, folder: Path, opener: Callable[..., Table], warn: Warn) -> Table:
    """Return the archive's table, or else, if it names none of the images, a row for each."""
    names = sorted(name for name in archive.names if suffix_of(name) in CONTENT_TYPES)
    if len(names) == 1 and not any(map(has_image_suffix, archive.names)):
        with archive.opened(names[0]) as source:
            return opener(source, names[0], Path(tempfile.mkdtemp(dir=folder)), warn=warn)
    for name in names[:_MAX_TRIED_TABLES]:
        warnings = [f"The rows are those of {name}"]
        with contextlib.suppress(TableError), archive.opened(name) as source:
            table = opener(source, name, Path(tempfile.mkdtemp(dir=folder)), warn=warnings.append)
            archive.table_folder = str(PurePath(name).parent)
            if columns := archive.image_columns(table):
                table.files, table.image_columns = archive, columns
                for warning in warnings:
                    warn(warning)
                return table
    archive.table_folder = ""
    return FileList(archive.names, archive, warn)


def _fits(task: Task | None, columns: list[str]) -> bool:
    try:
        return task is not None and bool(task.bind(columns))
    except TableError:
        return False


def _holds_records(text: Path, suffix: str, task: Task | None) -> bool:
    first = records.first_record(text)
    if first.keys() >= {"custom_id", "body"}:
        raise TableError("It holds whole requests as JSON.", hint="Run it without --prompt.")
    if suffix == "txt":  # One prompt a line, even if it is JSON, unless the prompt names its keys.
        return bool(first) and _fits(task, list(first))
    return bool(first) or suffix in ("jsonl", "json")


def _unpacked_copy(source: IO[bytes], folder: Path, max_bytes: int | None) -> Path:
    copy = _copy(source, folder / "table.original", max_bytes)
    with copy.open("rb") as file:
        if file.read(2) != GZIP_MARK:
            return copy
    try:
        with gzip.open(copy) as packed:
            return _copy(packed, folder / "table.unpacked", max_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TableError(f"It cannot be unpacked: {error}.") from error


def _copy(source: Any, target: Path, max_bytes: int | None) -> Path:
    with target.open("wb") as file:
        while chunk := source.read(2**20):
            file.write(chunk)
            if max_bytes and file.tell() > max_bytes:
                raise TableError(f"It holds more than {max_bytes:,} bytes.")
    return target


def check_size(format: str, *, rows: int, columns: int) -> None:
    if format == "xlsx" and (rows >= _MAX_SHEET_ROWS or columns > _MAX_SHEET_COLUMNS):
        raise TableError(
            f"A workbook holds at most {_MAX_SHEET_ROWS:,} rows and {_MAX_SHEET_COLUMNS:,} columns;"
            " choose another format for the results."
        )


def write(results: Results, file: IO[bytes], format: str) -> None:
    if format == "xlsx":
        from inferenceflow.tables.formats import workbook_writer

        workbook_writer.write(results, file)
    elif format == "parquet":
        from inferenceflow.tables.formats import parquet

        parquet.write(results, file)
    elif format in ("jsonl", "json"):
        # An escape for half a surrogate pair reads back, in JSON, as that half.
        with _as_text(file, "utf-8", "backslashreplace") as text:
            records.write(results, text, as_array=format == "json")
    else:
        # Without the BOM, Excel takes UTF-8 for the local code page.
        with _as_text(file, "utf-8-sig", "replace") as text:
            delimited.write(results, text, tabs=format == "tsv")


@contextlib.contextmanager
def _as_text(file: IO[bytes], encoding: str, errors: str) -> Iterator[IO[str]]:
    text = io.TextIOWrapper(file, encoding, errors, newline="")
    try:
        yield text
    finally:
        text.detach()  # The file stays open for its owner.
