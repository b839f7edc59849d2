import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from inferenceflow.tables.batch import TableBatch
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.frames import frame_of
from inferenceflow.tables.task import Task
from tests.tables.batches import outcomes, prompts

RECORDS = [{"id": 1, "text": "a"}, {"id": 2, "text": None}, {"id": 3, "text": "c"}]
FIELDS = {"n": {"type": "integer"}, "tags": {"type": "array", "items": {"type": "string"}}}
ANSWERS = ['{"n": 7, "tags": ["x"]}', '{"n": 9, "tags": []}']
KINDS = {
    "pandas": (pd.DataFrame, lambda frame: pa.Table.from_pandas(frame).to_pylist()),
    "polars": (pl.DataFrame, pl.DataFrame.to_dicts),
    "arrow": (pa.Table.from_pylist, pa.Table.to_pylist),
    "datasets": (datasets.Dataset.from_list, list),
    "list": (list, list),
}


def mapped(data, answers=ANSWERS):
    frame = frame_of(data)
    batch = TableBatch(frame, Task(prompt="{text}", schema={"properties": FIELDS}), warn=print)
    rows = batch.answered(outcomes(batch, answers), whole_rows=False)
    return prompts(batch), frame.with_columns(batch.new_columns, (values for _, values in rows))


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_comes_back_as_the_same_kind_with_typed_columns(kind):
    make, to_records = KINDS[kind]
    data = make(RECORDS)

    sent, result = mapped(data)

    assert (sent, type(result), to_records(data)) == (["a", "c"], type(data), RECORDS)
    assert [repr(list(row.values())[:4]) for row in to_records(result)] == [
        "[1, 'a', 7, ['x']]",
        "[2, None, None, None]",
        "[3, 'c', 9, []]",
    ]


def test_pandas_keeps_its_index_and_columns_that_arrow_cannot_hold():
    cells = {"text": pd.Categorical(["a", "c"]), 0: [object(), 1]}
    data = pd.DataFrame(cells, index=[5, 5])

    _, result = mapped(data)

    pd.testing.assert_frame_equal(result.iloc[:, :2], data)
    assert (list(result["n"]), str(result["n"].dtype)) == ([7, 9], "Int64")


def test_a_reordered_dataset_gets_each_answer_on_its_own_row():
    sent, result = mapped(datasets.Dataset.from_list(RECORDS).select([2, 0]))

    assert (sent, [(row["id"], row["n"]) for row in result]) == (["c", "a"], [(3, 7), (1, 9)])


def test_anything_else_is_refused():
    with pytest.raises(TableError, match="This LazyFrame is none of them"):
        frame_of(pl.LazyFrame(RECORDS))
