import csv
import datetime
import decimal
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.formats import CONTENT_TYPES, is_table, open_table
from tests.tables.batches import batch_of, prompts, written

RECORDS = [{"id": 1, "question": "Two\nlines, “é”", "gold": "x"}, {"id": 2, "question": "=1+1"}]
QUESTIONS = [record["question"] for record in RECORDS]
DAY = datetime.datetime(2026, 1, 31)  # noqa: DTZ001


def jsonl(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def workbook(edit=None, **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(book)
    book.save(file)
    return file.getvalue()


def with_sheet_xml(content, old, new):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as target:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name, prompt="{question}", **options):
        return batch_of(content, name, tmp_path, prompt=prompt, **options)

    return read


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (jsonl(), "in.jsonl"),
        (jsonl(), "stdin"),
        (jsonl(), "in.txt"),
        (b"\xef\xbb\xbf\r\n" + jsonl().replace(b"\n", b"\r\n\r\n"), "in.ndjson"),
        (jsonl().decode().encode("utf-16"), "in.jsonl"),
        (gzip.compress(jsonl(), mtime=0), "in.jsonl.gz"),
        (json.dumps(RECORDS, indent=2).encode(), "in.json"),
        (parquet(pa.Table.from_pylist(RECORDS)), "in.parquet"),
        (parquet(pa.Table.from_pylist(RECORDS)), "misnamed.csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_the_prompts_column_is_sent(read, content, name):
    assert prompts(read(content, name)) == QUESTIONS
    assert is_table(name, content)


@pytest.mark.parametrize("format", CONTENT_TYPES)
def test_results_in_any_format_can_be_the_next_input(read, format):
    results = written(read(jsonl(), "in.jsonl"), ["A\r\x07_x0041_ b", "B"], format)

    assert prompts(read(results, f"in.{format}", "{id}{answer}")) == ["1A\r\x07_x0041_ b", "2B"]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (
            jsonl([{"q": "a", "gold": "b"}]),
            "in.jsonl",
            "no column 'question'. The columns are: 'q'",
        ),
        (jsonl() + b'{"question": \n', "in.jsonl", "Line 3 is not JSON"),
        (jsonl() + b'"a"\n', "in.jsonl", "Line 3 is not a JSON object"),
        (b'[{"question": "a"}, 1]', "in.json", "Item 2 is not a JSON object"),
        (parquet(pa.table({"question": ["a"]}))[:-9], "in.parquet", "not a whole Parquet file"),
        (parquet(pa.table({"question": [b"\xff"]})), "in.parquet", "Row 1 has binary data"),
        (workbook(Data=[["question"], ["=A1"]]), "in.xlsx", "Row 2 has a formula that was never"),
        (workbook(Data=[]), "in.xlsx", "no header"),
        (b"\xd0\xcf\x11\xe0", "in.xls", "save it as .xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(read, content, name, cause):
    with pytest.raises(TableError) as refusal:
        read(content, name)

    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(b"a\n" * 50_000, mtime=0),
        workbook(Data=[["a" * 30_000] * 4, *[[n] for n in range(2000)]]),
        parquet(pa.table({"a": ["a" * 100_000]})),
    ],
    ids=["gzip", "workbook", "parquet"],
)
def test_the_size_limit_is_of_the_unpacked_file(tmp_path, content):
    assert len(content) < 50_000
    with pytest.raises(TableError, match="more than 50,000 bytes"):
        open_table(io.BytesIO(content), "in", tmp_path, max_bytes=50_000, warn=print)


def test_a_batch_file_is_not_a_table():
    assert not is_table("in.jsonl", b'{"custom_id" : "a"}\n')
    assert not is_table("in.jsonl", b'{"body": {"messages": []}}\n')
    assert not is_table("in.jsonl", b'{"oops": 1}\n{"custom_id": "a"}\n')


def test_each_request_is_on_the_line_of_its_row(read, tmp_path):
    read(b'\n{"question": "a"}\n{}\n\n{"question": "b"}\n', "in.jsonl").write_requests(
        tmp_path / "r"
    )

    lines = (tmp_path / "r").read_text().splitlines()

    ids = [line and json.loads(line)["custom_id"] for line in lines]
    assert ids == ["", "row-2", "", "", "row-5"]


def test_records_keep_their_own_text(read):
    record = '{"question": "a", "n": 1.10, "big": 123456789012345678901234567890, "error": [1]'

    assert written(read(f"{record} }}\n{{}}", "in.jsonl"), ["A"]).decode().splitlines() == [
        f'{record}, "answer_2": "A", "finish_reason_2": "stop", "error_2": null}}',
        '{"answer_2": null, "finish_reason_2": null,'
        ' "error_2": "Not sent: the prompt\'s columns are empty."}',
    ]


def test_values_enter_a_prompt_as_people_write_them(read):
    cells = {
        "a": pa.array([0.1], pa.float32()),
        "b": [True],
        "c": [DAY.date()],
        "d": [{"tags": ["é"]}],
        "e": [float("nan")],
        "f": [decimal.Decimal("1.50")],
    }

    batch = read(parquet(pa.table(cells)), "in.parquet", "{a} {b} {c} {d} [{e}] {f}")

    assert prompts(batch) == ['0.1 true 2026-01-31 {"tags": ["é"]} [] 1.50']


@pytest.mark.parametrize("sample", [None, 1024, 1500])
def test_parquet_keeps_its_types_and_its_order_across_chunks(read, sample):
    count = 2500
    table = pa.table(
        {
            "question": pa.array(map(str, range(count))).dictionary_encode(),
            "small": pa.array([None, 1] * (count // 2), pa.int8()),
            "at": pa.array(range(count), pa.timestamp("ns", "UTC")),
            "image": [{"bytes": b"\xff"}] * count,
        },
        metadata={"origin": "test"},
    )
    batch = read(parquet(table, row_group_size=700), "in.parquet", sample=sample)

    result = pq.read_table(io.BytesIO(written(batch, prompts(batch))))

    assert result.schema.types[:4] == table.schema.types
    assert result.schema.metadata == table.schema.metadata
    assert result.select(range(1, 4)).equals(table.select(range(1, 4))[:sample])
    assert result["answer"].to_pylist() == table["question"].to_pylist()[:sample]


def test_a_column_gets_the_one_type_that_holds_all_its_cells(read):
    first = {"question": "a", "n": 1, "mixed": 1, "flag": True, "id": 2**60 + 1, "empty": {}}
    last = {"question": "b", "n": 0.5, "mixed": "x", "flag": 2.5, "id": 0.5, "late": [1]}
    batch = read(jsonl([first] * 1024 + [last]), "in.jsonl")

    rows = pq.read_table(io.BytesIO(written(batch, ["A"] * 1025, "parquet"))).to_pylist()

    assert [list(row.values())[1:7] for row in (rows[0], rows[-1])] == [
        [1.0, "1", "true", str(2**60 + 1), "{}", None],
        [0.5, "x", "2.5", "0.5", None, [1]],
    ]


def test_a_workbook_keeps_its_sheets_titles_types_and_number_formats(read, capsys):
    def edit(book):
        book["Data"]["C4"].number_format = "0%"

    data = [
        ["Survey"],
        [],
        ["id", "question", "share", "day"],
        ["007", "a", 0.25, DAY],
        [],
        [8, "b"],
    ]
    batch = read(workbook(edit, Notes=[["Read me", 1]], Data=data), "in.xlsx")

    book = openpyxl.load_workbook(io.BytesIO(written(batch, ["=1+1", "#N/A"])))

    assert list(book["Notes"].values) == [("Read me", 1)]
    assert [list(row) for row in book["Data"].values] == [
        ["Survey", *[None] * 6],
        [None] * 7,
        ["id", "question", "share", "day", "answer", "finish_reason", "error"],
        ["007", "a", 0.25, DAY, "=1+1", "stop", None],
        [None] * 7,
        [8, "b", None, None, "#N/A", "stop", None],
    ]
    assert (book["Data"]["E4"].data_type, book["Data"]["E6"].data_type) == ("s", "s")
    assert book["Data"]["C4"].number_format == "0%"
    assert "'Data' is read" in capsys.readouterr().out


def test_a_sheet_can_be_chosen_and_a_hidden_one_is_passed_over(read):
    def edit(book):
        book["Old"].sheet_state, book.active = "hidden", 1

    content = workbook(edit, **{name: [["question"], [name]] for name in ("Old", "One", "Two")})

    assert prompts(read(content, "in.xlsx")) == ["One"]
    assert prompts(read(content, "in.xlsx", sheet="two")) == ["Two"]
    with pytest.raises(TableError, match="The sheets are: 'Old', 'One', 'Two'"):
        read(content, "in.xlsx", sheet="Three")


def test_a_formula_gives_its_saved_value_and_a_wrong_size_hides_no_row(read):
    content = workbook(Data=[["question"], ["a"], ["=1+1"], ["b"]])
    content = with_sheet_xml(content, b"</f><v />", b"</f><v>2</v>")

    assert prompts(read(with_sheet_xml(content, b"A1:A4", b"A1:A1"), "in.xlsx")) == ["a", "2", "b"]


def test_what_excel_cannot_hold_becomes_text_or_is_cut_with_a_warning(read, capsys):
    batch = read(jsonl([{"question": "=A1", "id": 2**60, "tags": [1]}]), "in.jsonl")

    sheet = openpyxl.load_workbook(io.BytesIO(written(batch, ["a" * 40_000], "xlsx"))).active

    assert [(c.value, c.data_type) for c in sheet[2][:3]] == [
        (text, "s") for text in ("=A1", str(2**60), "[1]")
    ]
    assert sheet["D2"].value.endswith("[cut: a cell holds no more]")
    assert "1 cell(s) were cut" in capsys.readouterr().out


def test_text_from_another_format_is_no_formula_in_a_csv(read):
    batch = read(jsonl([{"question": "=A1", "=n": -1}]), "in.jsonl")

    rows = list(csv.reader(written(batch, ["A"], "csv").decode("utf-8-sig").splitlines()))

    assert [row[:2] for row in rows] == [["question", "'=n"], ["'=A1", "-1"]]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"Survey\n,text\n0,a\n1,b\n", "in.csv"),
        (workbook(Data=[["Survey"], [None, "text"], [0, "a"], [1, "b"]]), "in.xlsx"),
    ],
    ids=["csv", "workbook"],
)
def test_the_header_is_found_before_there_is_a_prompt(tmp_path, content, name):
    assert open_table(io.BytesIO(content), name, tmp_path, warn=print).columns == ["", "text"]
