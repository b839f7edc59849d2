import gzip

import pytest

from inferenceflow.client.batch_file import BatchFile
from tests.stacks import chat_line

TEXT = f"{chat_line('a', model='m')}\n{chat_line('b')}{chat_line('c')}"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=["mark", "utf-16", "crlf", "gzip"],
)
def test_a_sample_is_the_same_however_the_file_was_saved(tmp_path, saved):
    (tmp_path / "saved").write_bytes(saved)

    file = BatchFile(tmp_path / "saved", tmp_path, sample=2)

    assert {line.number: line.request()["custom_id"] for line in file.lines()} == {1: "a", 3: "b"}
    assert file.model() == "m"


@pytest.mark.parametrize("odd", ["\ud83d", "\0"], ids=["half an emoji", "nul"])
def test_an_odd_character_does_not_hide_its_line(tmp_path, odd):
    (tmp_path / "saved").write_bytes(TEXT.replace("Tell", odd).encode("utf-16", "surrogatepass"))

    file = BatchFile(tmp_path / "saved", tmp_path)

    assert [line.request()["custom_id"] for line in file.lines()] == ["a", "b", "c"]


def test_an_azure_url_gives_the_endpoint(tmp_path):
    (tmp_path / "saved").write_text('{"url": "/embeddings", "body": {"input": "a"}}')

    assert BatchFile(tmp_path / "saved", tmp_path).endpoint(client=None) == "/v1/embeddings"
