import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.formats import is_table
from inferenceflow.tables.prompt import bind
from tests.tables.batches import batch_of, prompts, written

TEXTS = ["Café, crème; 5 €", 'She said "no"\nand left', " {text}\t| "]
ROWS = [["id", "text"], *([str(number), text] for number, text in enumerate(TEXTS))]


def saved(rows=ROWS, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, template="{text}", name="in.csv", **options):
        return batch_of(content, name, tmp_path, prompt=template, **options)

    return read


def answered(sheet, answers, separator=","):
    text = written(sheet, answers).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))


FORMS = {
    "comma": saved(),
    "semicolon": saved(delimiter=";"),
    "tab": saved(delimiter="\t"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "declared": "sep=:\r\n" + saved(delimiter=":"),
    "mark": saved().encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t").encode("utf-16"),
    "windows-1252": saved(delimiter=";").encode("cp1252"),
    "old mac": saved().replace("\r\n", "\r"),
    "gzip": gzip.compress(saved().encode(), mtime=0),
    "titles": "Reviews\r\n\r\n" + saved(),
    "padded titles": saved([["Reviews, by date", ""], ["", ""], *ROWS], delimiter=";"),
    "blank rows": saved([[], ROWS[0], ["", ""], *ROWS[1:], [], [" "]]),
    "loose header": saved([["", " Text\xa0"], *ROWS[1:]]),
    "ragged": saved([[*ROWS[0], "note"], ROWS[1], [*ROWS[2], "a", "b"], ROWS[3]]),
    "one column": saved([row[1:] for row in ROWS]),
    "one column, semicolon locale": saved([row[1:] for row in ROWS], delimiter=";"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_prompts_are_the_same_however_the_file_was_saved(read, form):
    assert prompts(read(FORMS[form])) == TEXTS


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        ('id, text\n1, "a, b"\n', "in.csv", ["a, b"]),
        ("text\nsome, text\nmore, too\n", "in.csv", ["some, text", "more, too"]),
        ('id\ttext\n1\t"Good" film\n', "in.tsv", ['"Good" film']),
        ('"Hi," I said\r\n\r\na\tb;c\u2028d\n', "in.txt", ['"Hi," I said', "a\tb;c\u2028d"]),
        ("a, b\nc, d\n", "prompts", ["a, b", "c, d"]),
        ("Hi, text\nBye\n", "in.txt", ["Hi, text", "Bye"]),
        (FORMS["utf-16"], "unicode.txt", TEXTS),
    ],
    ids=["spaced", "typed commas", "google", "lines", "no suffix", "no header", "excel text"],
)
def test_typed_and_unquoted_files(read, content, name, expected):
    assert prompts(read(content, name=name)) == expected


def test_windows_1252_may_hold_a_pair_that_is_also_utf_8(read):
    text = "Schöne Grüße für die Tür, „viel Spaß“"

    assert prompts(read(f"text\n{text}".encode("cp1252"))) == [text]


@pytest.mark.parametrize(
    "text", ["à", "à Paris", "café", "Grüße", "5 €", "“hi”", "it\u2019s", "plain"]
)
@pytest.mark.parametrize(
    "encoding",
    ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"],
)
def test_a_short_file_is_read_in_each_supported_encoding(read, text, encoding):
    assert prompts(read(f"text\n{text}".encode(encoding))) == [text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_only_accent_may_come_late_or_before_an_end_of_file_mark(read, encoding):
    late = "text\n" + "plain words\n" * 30_000 + "café"

    assert prompts(read(late.encode(encoding)))[-1] == "café"
    assert prompts(read("text\r\ncafé\r\n\x1a".encode(encoding))) == ["café"]


def test_a_file_read_as_windows_1252_gets_a_warning(read, capsys):
    read("text\ncafé".encode("cp1252"))

    assert "read as Windows-1252; --encoding names another" in capsys.readouterr().out


def test_control_characters_do_not_make_a_file_binary(read):
    assert prompts(read("text\n\x1b[1mbold\x1b[0m")) == ["\x1b[1mbold\x1b[0m"]


def test_a_huge_cell_and_another_encoding(read):
    text = "привет " * 100_000

    assert prompts(read(f"text\n{text}".encode("cp1251"), encoding="cp1251")) == [text]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{a.b} {First name} {0} {price: $}", "1 2 3 6"),
        ("{first  NAME}{#4}{#5}", "245"),
        ('As {"x": {"y": {a.b}}} or {}', 'As {"x": {"y": 1}} or {}'),
        ('{{"x": {{"y": {a.b}}}}} {{label}}', '{"x": {"y": 1}} {label}'),
        ("One of {yes, no}: {0} }", "One of {yes, no}: 3 }"),
    ],
)
def test_places_are_filled_and_other_braces_stay(template, expected):
    header = ["a.b", "First name", "0", "twin", "twin", "price: $"]

    assert bind(template, header).fill("123456") == expected


@pytest.mark.parametrize(
    ("content", "template", "cause"),
    [
        ("id;review\n1;a, b\n", "{text}", "no column 'text'. The columns are: 'id', 'review'"),
        ("Title\nid,review\n1,text\n", "{text}", "The columns are: 'id', 'review'"),
        ("a,text,text\n1,2,3\n", "{text}", "write {#2} or {#3}"),
        ("id,review\n1,a\n", None, "--prompt 'Classify: {review}'"),
        ("id,text\n1,a\n", "Classify: {{text}}", "must name a column"),
        ('id,text\n1,a\n2,"open\n3,b\n', "{text}", "begins on line 3"),
        ("id,text\n1,\n", "{text}", "no row with text"),
        ("\n", "{text}", "no header"),
        ("text\né\n".encode() + b"\xff", "{text}", "Line 3 is not utf-8"),
        ("text\n привет".encode("cp1251"), "{text}", "give --encoding"),
        (b"PK\x03\x04", "{text}", "not a whole .xlsx workbook"),
        ("text\né\né".encode()[:-1], "{text}", "Line 3 is not utf-8"),
        ("text\nとても良い商品でした".encode("cp932"), "{text}", "give --encoding"),
    ],
)
def test_a_refusal_names_its_cause(read, content, template, cause):
    with pytest.raises(TableError) as refusal:
        read(content, template)

    assert cause in f"{refusal.value} {refusal.value.hint}"


def test_requests_as_json_are_never_taken_for_prompts(read):
    with pytest.raises(TableError, match="whole requests"):
        read('{"custom_id": "a", "body": {}}\n', name="in.txt")

    assert not is_table("in.txt", b'{"custom_id": "a", "body": {}}')


def test_answers_stand_beside_their_rows(read, capsys):
    sheet = read("Title\nid;text;Answer\n1;a\n\n2;;=A1\n3;c;x;extra\n4;d;y\n5;e;z\n6;f;\n")
    failed = {"error": {"message": "Too long."}}

    assert answered(sheet, ["A", failed, None, "E;\n", "\ud83d"], ";") == [
        ["Title"],
        ["id", "text", "Answer", "", "answer_2", "finish_reason_2", "error_2"],
        ["1", "a", "", "", "A", "stop", ""],
        [],
        ["2", "", "=A1", "", "", "", "Not sent: the prompt's columns are empty."],
        ["3", "c", "x", "extra", "", "", "Too long."],
        ["4", "d", "y", "", "", "", "The batch gave no outcome for this row."],
        ["5", "e", "z", "", "E;", "stop", ""],
        ["6", "f", "", "", "?", "stop", ""],
    ]
    assert "may lack quotes: row 6\n" in capsys.readouterr().out


def test_no_answer_or_plain_line_is_a_formula_but_numbers_stay(read):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\uff1d1", "-1", "+0.5", "a=b"]
    sheet = read("\n".join(texts), None, "in.txt")

    rows = answered(sheet, [f" \n{text}" for text in texts])

    safe = [f"'{text}" for text in texts[:5]] + texts[5:]
    assert [row[:2] for row in rows] == [["text", "answer"], *([text, text] for text in safe)]


@given(
    cells=st.lists(st.tuples(*[st.text('ab ,;\t|"\r\né')] * 2), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
)
def test_any_cells_come_back_unchanged(tmp_path_factory, cells, separator):
    folder = tmp_path_factory.mktemp("sheet")
    rows = [["note", "text"], *([note, f"{text}."] for note, text in cells)]
    sheet = batch_of(saved(rows, delimiter=separator), "in.csv", folder, prompt="{text}")

    result = answered(sheet, ["A"] * len(cells), separator)

    assert [row[:2] for row in result] == rows
