"""Parquet files, read and written a chunk of rows at a time."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from inferenceflow.tables.arrow import CHUNK_ROWS, chunks, schema_of, to_arrays, to_values
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.results import Results
from inferenceflow.tables.schema import well_formed
from inferenceflow.tables.table import Row, Table, as_text

_ROW_GROUP_BYTES = 2**23
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)


class ParquetTable(Table):
    format = "parquet"

    def __init__(self, path: Path, *, max_bytes: int | None) -> None:
        self._path = path
        with self._open() as file:
            self.schema = file.schema_arrow
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            if max_bytes and size > max_bytes:
                raise TableError(f"It holds more than {max_bytes:,} bytes.")
            fitting = _ROW_GROUP_BYTES * file.metadata.num_rows // max(1, size)
            self._chunk_rows = min(CHUNK_ROWS, max(1, fitting))  # Fewer if the rows hold images.
        self.columns = self.schema.names
        if not self.columns:
            raise TableError("It has no columns.")

    def rows(self, only: Collection[int] | None = None) -> Iterator[Row]:
        number = 0
        for batch in self.batches():
            unread = [None] * len(batch)
            columns = [
                to_values(array) if only is None or index in only else unread
                for index, array in enumerate(batch.columns)
            ]
            for cells in zip(*columns, strict=True):
                yield Row(number := number + 1, cells)

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            yield from file.iter_batches(self._chunk_rows, use_threads=False)

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            # Unbuffered, Arrow reads a whole row group at once, and that may be the whole file.
            with pq.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise TableError(f"It is not a whole Parquet file: {error}") from error


def write(results: Results, file: IO[bytes]) -> None:
    table, added = results.table, schema_of(results.new_columns)
    own = table.schema if isinstance(table, ParquetTable) else _inferred_schema(table)
    schema = pa.schema([*own, *added], own.metadata)
    with pq.ParquetWriter(file, schema) as writer:
        group: list[pa.RecordBatch] = []
        size = 0
        for arrays, values in _chunks(results, own):
            group.append(pa.record_batch([*arrays, *to_arrays(values, added)], schema=schema))
            if (size := size + group[-1].nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _chunks(results: Results, own: pa.Schema) -> Iterator[tuple[list[pa.Array], list[list[Any]]]]:
    """Yield the input's own arrays, with the new values of the same rows."""
    table = results.table
    if not isinstance(table, ParquetTable):
        for chunk in chunks(results.data_rows()):
            arrays = [_array([r.cell(n) for r, _ in chunk], f.type) for n, f in enumerate(own)]
            yield arrays, [values for _, values in chunk]
        return
    for batch in table.batches():  # They are copied as they are, never through Python's types.
        values = [each for _, (_, each) in zip(range(len(batch)), results.rows, strict=False)]
        if len(batch) and not values:  # A sample has ended.
            break
        yield batch.slice(0, len(values)).columns, values
    next(results.rows, None)  # Lets the rows end, and so give their warnings.


def _array(cells: list[Any], wanted: pa.DataType) -> pa.Array:
    if pa.types.is_string(wanted):
        cells = [None if cell is None else well_formed(as_text(cell)) for cell in cells]
    return pa.array(cells, wanted)


def _inferred_schema(table: Table) -> pa.Schema:
    """Give each column the one type that holds all of its cells unchanged, or else text."""
    types = [pa.null()] * len(table.unique_columns())
    for chunk in chunks(table.rows()):
        types = [_widened(old, [row.cell(n) for row in chunk]) for n, old in enumerate(types)]
    for chunk in chunks(table.rows()):  # A later chunk may have widened a type past an earlier one.
        types = [_checked(old, [row.cell(n) for row in chunk]) for n, old in enumerate(types)]
    return pa.schema(zip(table.unique_columns(), map(_storable, types), strict=True))


def _widened(known: pa.DataType, cells: list[Any]) -> pa.DataType:
    kinds = {float if type(cell) is int else type(cell) for cell in cells if cell is not None}
    if known == pa.string() or len(kinds) > 1:  # Arrow would turn True into 1.0, for one.
        return pa.string()
    try:
        both = [pa.schema([("", each)]) for each in (known, pa.array(cells).type)]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except _MISFITS:
        return pa.string()


def _checked(wanted: pa.DataType, cells: list[Any]) -> pa.DataType:
    try:
        return wanted if wanted == pa.string() else pa.array(cells, wanted).type
    except _MISFITS:
        return pa.string()


def _storable(wanted: pa.DataType) -> pa.DataType:
    """Parquet cannot store every Arrow type: an object with no fields is one."""
    try:
        pq.write_table(pa.schema([("cell", wanted)]).empty_table(), pa.BufferOutputStream())
    except pa.ArrowException:
        return pa.string()
    return wanted
