"""Tables in memory: pandas and polars frames, Arrow tables, Hugging Face datasets, and lists.

Only the prompt's columns are read, and each library appends the new ones itself, so the input's
own columns are never converted.
"""

import abc
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from inferenceflow.tables.arrow import CHUNK_ROWS, chunks, schema_of, to_arrays, to_values
from inferenceflow.tables.columns import Column
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.table import Row, Table

Values = Iterable[list[Any]]  # For each row, its value in each new column.


class Frame(Table):
    format = "parquet"

    def __init__(self, data: Any, columns: Iterable[object]) -> None:
        self._data, self.columns = data, [str(name) for name in columns]

    def rows(self, only: Collection[int] | None = None) -> Iterator[Row]:
        for start in range(0, len(self._data), CHUNK_ROWS):
            stop = min(start + CHUNK_ROWS, len(self._data))
            unread = [None] * (stop - start)
            columns = [
                self._cells(index, start, stop) if only is None or index in only else unread
                for index in range(len(self.columns))
            ]
            for number, cells in enumerate(zip(*columns, strict=True), start + 1):
                yield Row(number, cells)

    @abc.abstractmethod
    def _cells(self, column: int, start: int, stop: int) -> list[Any]: ...

    @abc.abstractmethod
    def with_columns(self, columns: Sequence[Column], values: Values) -> Any:
        """Return a new table of the same kind, with these columns after its own."""


def frame_of(data: Any) -> Frame:
    if _is(data, "pandas", "DataFrame"):
        return _Pandas(data, data.columns)
    if _is(data, "polars", "DataFrame"):
        return _Polars(data, data.columns)
    if _is(data, "datasets", "Dataset"):
        return _Dataset(data, data.column_names)
    if isinstance(data, pa.Table):
        return _Arrow(data, data.column_names)
    if isinstance(data, list) and all(isinstance(each, Mapping) for each in data):
        return _Records(data)
    raise TableError(
        "Give a pandas or polars DataFrame, an Arrow Table, a Hugging Face Dataset, a list of"
        f" dicts, or the path of a folder. This {type(data).__name__} is none of them."
    )


def _is(data: object, module: str, name: str) -> bool:
    """Check a type without importing its library, which need not be installed."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _arrow_table(columns: Sequence[Column], values: Values) -> pa.Table:
    schema = schema_of(columns)
    batches = [pa.record_batch(to_arrays(each, schema), schema=schema) for each in chunks(values)]
    return pa.Table.from_batches(batches, schema)


class _Pandas(Frame):
    def _cells(self, column: int, start: int, stop: int) -> list[Any]:
        series = self._data.iloc[start:stop, column]
        if series.dtype == "float32":
            return to_values(pa.array(series))
        return [None if gone else cell for cell, gone in zip(series, series.isna(), strict=True)]

    def with_columns(self, columns: Sequence[Column], values: Values) -> Any:
        pandas, added, result = (
            sys.modules["pandas"],
            _arrow_table(columns, values),
            self._data.copy(),
        )
        # With its default types, one failed row would turn a column of integers into floats.
        nullable = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
        for column, array in zip(columns, added.columns, strict=True):
            if isinstance(column.type, str):
                series = array.to_pandas(types_mapper=nullable.get)
            else:
                series = pandas.Series(array.to_pylist(), dtype=object)
            result[column.name] = series.array  # By position, whatever the index is.
        return result


class _Polars(Frame):
    def _cells(self, column: int, start: int, stop: int) -> list[Any]:
        return to_values(self._data.to_series(column)[start:stop].to_arrow())

    def with_columns(self, columns: Sequence[Column], values: Values) -> Any:
        return self._data.hstack(sys.modules["polars"].from_arrow(_arrow_table(columns, values)))


class _Arrow(Frame):
    def _cells(self, column: int, start: int, stop: int) -> list[Any]:
        return to_values(self._data.column(column)[start:stop])

    def with_columns(self, columns: Sequence[Column], values: Values) -> Any:
        added, result = _arrow_table(columns, values), self._data
        for field, array in zip(added.schema, added.columns, strict=True):
            result = result.append_column(field, array)
        return result


class _Dataset(Frame):
    def _cells(self, column: int, start: int, stop: int) -> list[Any]:
        return to_values(self._data.with_format("arrow")[start:stop].column(self.columns[column]))

    def with_columns(self, columns: Sequence[Column], values: Values) -> Any:
        added, result = _arrow_table(columns, values), self._data
        for name, array in zip(added.column_names, added.columns, strict=True):
            result = result.add_column(name, array)
        return result


class _Records(Frame):
    def __init__(self, data: list[Mapping[Any, Any]]) -> None:
        self._keys = list(dict.fromkeys(key for record in data for key in record))
        super().__init__(data, self._keys)

    def _cells(self, column: int, start: int, stop: int) -> list[Any]:
        return [record.get(self._keys[column]) for record in self._data[start:stop]]

    def with_columns(self, columns: Sequence[Column], values: Values) -> Any:
        names = [column.name for column in columns]
        added = (dict(zip(names, each, strict=True)) for each in values)
        return [{**record, **more} for record, more in zip(self._data, added, strict=True)]
