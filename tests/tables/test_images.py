"""Images and PDFs in a folder, an archive or a table's cells."""

import base64
import csv
import io
import json
import tempfile
import unicodedata
import zipfile
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

from inferenceflow.client.errors import ClientError
from inferenceflow.client.table_file import TableFile
from inferenceflow.tables.attaching import Uploader
from inferenceflow.tables.batch import TableBatch
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.frames import frame_of
from inferenceflow.tables.task import Task
from tests.images import data_url, opened, picture, zipped
from tests.tables.batches import batch_of, written


@pytest.fixture
def read(tmp_path):
    """Saves the files, and opens one of their paths as `run` does."""

    def read(path, files, prompt="Total?", **task):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        file = TableFile(path=tmp_path / path, task=Task(prompt=prompt, **task))
        return file.open(Path(tempfile.mkdtemp(dir=tmp_path)), warn=print)

    return read


@pytest.fixture
def sent(tmp_path):
    """Each request's parts: a text, the bytes of an inline file, or the id of an uploaded one."""

    def plain(part):
        if "file_data" in (file := part.get("file", {})):
            return base64.b64decode(file["file_data"].partition(",")[2])
        return part.get("text") or file["file_id"]

    def sent(batch, upload=None, line_bytes=2**20, file_bytes=2**20):
        uploader = Uploader(upload, line_bytes=line_bytes, file_bytes=file_bytes)
        batch.write_requests(path := tmp_path / "requests", attacher=uploader)
        bodies = [json.loads(line)["body"] for line in path.read_text().splitlines() if line]
        contents = [body["messages"][-1]["content"] for body in bodies]
        return [each if isinstance(each, str) else list(map(plain, each)) for each in contents]

    return sent


def rows_of(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


def test_a_folder_gives_a_row_for_each_image_and_pdf(read, sent, capsys):
    files = {"b.PDF": b"B", "=a.jpg": b"A", "may/c.png": b"C", "notes.txt": b"n"}
    files |= dict.fromkeys([".DS_Store", "._b.PDF", "Thumbs.db", ".cache/d.png"], b"hidden")
    batch = read("in", {f"in/{name}": content for name, content in files.items()})

    assert sent(batch) == [[b"A", "Total?"], [b"B", "Total?"], [b"C", "Total?"]]
    assert capsys.readouterr().out == "Left out, as neither images nor PDFs: notes.txt\n"
    assert [row[:2] for row in rows_of(written(batch, "123"))] == [
        ["file", "answer"],
        ["'=a.jpg", "1"],
        ["b.PDF", "2"],
        ["may/c.png", "3"],
    ]
    assert sent(read("in/b.PDF", {}, "See {file}.")) == [["See ", b"B", "."]]


def test_a_column_names_files_as_people_write_them(read, sent, tmp_path):
    files = {"t/a.png": b"A", "t/in/b.png": b"B", "c.png": b"C", "t/d": b"D", "t/e": b"E"}
    files[unicodedata.normalize("NFD", "t/é.png")] = b"F"
    names = [" a.png ", r"in\b.png", str(tmp_path / "c.png"), ["d", "e"], "é.png", data_url(b"G")]
    frame = pd.DataFrame({"scan": [n if isinstance(n, str) else json.dumps(n) for n in names]})
    batch = read("t/t.csv", files | {"t/t.csv": frame.to_csv().encode()}, images=["Scan"])

    assert [b"".join(parts[:-1]) for parts in sent(batch)] == [b"A", b"B", b"C", b"DE", b"F", b"G"]


def test_a_file_that_cannot_be_sent_costs_only_its_row(read, sent, tmp_path, capsys):
    table = b"scan,note\ngone.png,1\na.png,2\nhttps://example.com/a.png,3\nempty.png,4\n,5\n.,6\n"
    files = {"t.csv": table, "a.png": b"A", "empty.png": b""}
    batch = read("t.csv", files, "{note}: {scan}", images=["scan"])

    assert sent(batch) == [["2: ", b"A"]]
    assert "rows 2, 4, 5, 6, 7. In row 2, there is no file 'gone.png'" in capsys.readouterr().out

    (tmp_path / "a.png").unlink()  # Its answer was paid for.
    rows = rows_of(written(batch, [None, "x", None, None, None, None]))[1:]
    assert [row[2] or row[4][:27] for row in rows] == [
        "Not sent: there is no file ",
        "x",
        "Not sent: no URL is fetched",
        "Not sent: 'empty.png' is em",
        "Not sent: no image is given",
        "Not sent: there is no file ",
    ]


def test_a_name_is_sent_as_text_unless_its_column_is_given(read, sent, capsys):
    batch = read("t.csv", {"t.csv": b"scan\na.png\n", "a.png": b"A"}, "Rename {scan}")

    assert sent(batch) == ["Rename a.png"]
    assert "gets only a file's name, unless --images" in capsys.readouterr().out


def test_only_the_client_opens_a_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"A")
    table = f"scan\n{path}\n../a.png\n../../a.png\n".encode()
    for content, name in [(table, "t.csv"), (zipped({"t.csv": table}), "t.zip")]:
        with pytest.raises(TableError, match="In row 2, there is no file"):
            batch_of(content, name, tmp_path, prompt="Total?", images=["scan"])


def test_an_archive_gives_its_table_if_that_names_its_images(read, sent):
    files = {"d/img/a.png": b"A", "d/img/b.png": b"B", "d/old/b.png": b"C", "__MACOSX/d.png": b"x"}
    naming = {"d/t.csv": b"id,scan\n1,img/b.png\n2,a.png\n3,b.png\n"}
    with_table = read("1.zip", {"1.zip": zipped(files | naming)})
    without = read("2.zip", {"2.zip": zipped(files | {"d/t.csv": b"id\n1\n"})})

    assert sent(with_table) == [[b"B", "Total?"], [b"A", "Total?"]]
    assert "several files are named 'b.png'" in rows_of(written(with_table, ["", "", None]))[3][4]
    assert [parts[0] for parts in sent(without)] == [b"A", b"B", b"C"]
    assert sent(read("3.zip", {"3.zip": zipped({"t.csv": b"id\n1\n"})}, "{id}")) == ["1"]


@pytest.mark.parametrize(
    ("path", "content", "prompt", "cause"),
    [
        ("in/a.txt", b"a", "Total?", "It holds no image or PDF"),
        ("in/a.png", b"A", None, "must say what to ask of each image"),
        ("a.zip", zipped({"a.png": b"A"})[:-9], "Total?", "not a whole ZIP"),
        ("a.zip", zipped({"a.png": b"A"}, zipfile.ZIP_BZIP2), "Total?", "save it as a plain ZIP"),
    ],
    ids=["no images", "no prompt", "cut short", "bzip2"],
)
def test_an_unusable_folder_or_archive_is_refused(read, path, content, prompt, cause):
    with pytest.raises(ClientError, match=cause):
        read(path.partition("/")[0], {path: content}, prompt)


def test_images_that_a_table_holds_need_only_be_named_in_the_prompt(read, sent, tmp_path):
    red = Image.new("RGB", (4, 4), "red")
    dataset = datasets.Dataset.from_dict({"image": [red]})
    dataset.to_parquet(tmp_path / "t.parquet")
    frames = [dataset, [{"image": red}], pd.DataFrame({"image": [{"bytes": picture("red")}]})]
    batches = [TableBatch(frame_of(each), Task(prompt="{image}?"), warn=print) for each in frames]
    by_path = {"t.jsonl": b'{"image": {"bytes": null, "path": "a.png"}}', "a.png": picture("red")}
    batches += [read("t.parquet", {}, "{image}?"), read("t.jsonl", by_path, "{image}?")]

    for batch in batches:
        ((content, text),) = sent(batch)
        assert (opened(data_url(content)).getpixel((0, 0)), text) == ((255, 0, 0), "?")


def test_a_damaged_pillow_image_costs_only_its_row(sent):
    Image.effect_noise((64, 64), 50).save(whole := io.BytesIO(), "PNG")
    rows = [{"image": Image.open(io.BytesIO(whole.getvalue()[:end]))} for end in (1000, None)]
    warnings = []

    batch = TableBatch(frame_of(rows), Task(prompt="{image}?"), warn=warnings.append)

    assert len(sent(batch)) == 1
    assert "the image is damaged" in warnings[0]


def test_a_file_is_uploaded_once_if_it_repeats_or_does_not_fit(read, sent):
    files = {"a": b"a" * 30, "big": b"b" * 60, "c": b"c" * 30, "d": b"d" * 30}
    batch = read("t.csv", files | {"t.csv": b"scan\na\nbig\na\na\nc\nd\n"}, images=["scan"])
    uploads = []

    def upload(name, content):
        uploads.append(content)
        return f"file-{name}"

    sources = [parts[0] for parts in sent(batch, upload, line_bytes=100, file_bytes=200)]

    assert sources == [files["a"], "file-big", "file-a", "file-a", files["c"], "file-d"]
    assert uploads == [files["big"], files["a"], files["d"]]
