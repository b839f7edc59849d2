"""Converts between Python's values and Arrow's, for Parquet files and data frames."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from inferenceflow.tables.columns import Column
from inferenceflow.tables.schema import ColumnType

CHUNK_ROWS = 1024
_T = TypeVar("_T")
_TYPES = {
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "vector": pa.list_(pa.float32()),
}


def chunks(items: Iterable[_T]) -> Iterator[list[_T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, CHUNK_ROWS)):
        yield chunk


def schema_of(columns: Sequence[Column]) -> pa.Schema:
    return pa.schema([(column.name, _arrow_type(column.type)) for column in columns])


def _arrow_type(wanted: ColumnType) -> pa.DataType:
    if isinstance(wanted, dict):
        return pa.struct([(name, _arrow_type(each)) for name, each in wanted.items()])
    if isinstance(wanted, list):
        return pa.list_(_arrow_type(wanted[0]))
    return _TYPES.get(wanted, pa.string())


def to_arrays(rows: Sequence[Sequence[Any]], schema: pa.Schema) -> list[pa.Array]:
    return [pa.array([row[n] for row in rows], each.type) for n, each in enumerate(schema)]


def to_values(array: pa.Array) -> list[Any]:
    if pa.types.is_float32(array.type):  # Else 0.1 would become 0.10000000149011612.
        array = array.cast(pa.string()).cast(pa.float64())
    try:
        return list(array.to_pylist())
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, nor year 10000.
        return list(array.cast(pa.string()).to_pylist())
