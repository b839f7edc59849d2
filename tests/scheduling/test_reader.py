"""Files as people save them."""

import codecs
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.intake.envelope import parse_envelope
from scheduling.intake.errors import LineError
from scheduling.intake.reader import FileLimits, read_lines
from tests.factories import CHAT, chat_line

LIMITS = FileLimits(file_bytes=100_000, lines=50, line_bytes=2000)
LINE = json.dumps(chat_line("a"))


def read(data):
    """Each line's (custom_id, body) or LineError, and last any error of the whole file."""
    found = []
    try:
        for line in read_lines(io.BytesIO(data), LIMITS):
            envelope = parse_envelope(line, CHAT)
            is_error = isinstance(envelope, LineError)
            found.append(envelope if is_error else (envelope.custom_id, envelope.body))
    except LineError as error:
        found.append(error)
    return found


@given(
    texts=st.lists(st.text(max_size=30), min_size=1, max_size=5),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n \t\n", "\n\ufeff"]),
    last_newline=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    escaped=st.booleans(),
    zipped=st.booleans(),
)
def test_however_it_was_saved_a_file_reads_the_same(
    texts, newline, last_newline, encoding, escaped, zipped
):
    lines = [json.dumps(chat_line(f"r{n}", t), ensure_ascii=escaped) for n, t in enumerate(texts)]
    data = (newline.join(lines) + newline * last_newline).encode(encoding)

    assert read(gzip.compress(data) if zipped else data) == [
        (f"r{n}", {"messages": [{"role": "user", "content": text}]}) for n, text in enumerate(texts)
    ]


@given(
    st.sampled_from([b"", b"{", b"\x1f\x8b", codecs.BOM_UTF16_LE, codecs.BOM_UTF32_BE]), st.binary()
)
def test_any_other_bytes_give_errors_that_can_be_stored(start, rest):
    errors = read(start + rest)

    assert errors
    assert all(error.as_json()["message"].isprintable() for error in errors)


@pytest.mark.parametrize(
    "line",
    [
        {"custom_id": 7, "method": " post", "url": CHAT, "body": {"model": "tiny"}},
        {"custom_id": "7", "body": {"model": "tiny"}},
    ],
)
def test_unambiguous_variations_are_accepted(line):
    assert read(json.dumps(line).encode()) == [("7", {})]


@pytest.mark.parametrize(
    ("data", "seems"),
    [
        (json.dumps([chat_line("a")]).encode(), "JSON array"),
        (json.dumps([chat_line("a")] * 30).encode(), "JSON array"),
        (json.dumps([chat_line("a")], indent=2).encode(), "JSON array"),
        (json.dumps(chat_line("a"), indent=2).encode(), "pretty-printed"),
        (b"custom_id,prompt\na,Hello\n", "CSV"),
        (repr(chat_line("a")).encode(), "Python dict"),
        (
            json.dumps(chat_line("a", "café"), ensure_ascii=False).encode("cp1252"),
            "legacy encoding",
        ),
        (f"{LINE}\ufeff{LINE}".encode(), "joined files"),
        (LINE.replace('"POST"', "[" * 64 + "]" * 64).encode(), "more than 64 levels"),
        (f"```json\n{LINE}\n```".encode(), "Markdown fence"),
        (b"PK\x03\x04rest", "ZIP"),
        (gzip.compress(LINE.encode())[:-12], "cut short"),
        (b"\n \n", "no requests"),
        (LINE.replace('"Hello"', "NaN").encode(), "NaN"),
    ],
)
def test_another_kind_of_file_is_named(data, seems):
    assert seems in str(read(data)[0])


@pytest.mark.parametrize("text", ["a\0b", "a\tb", "a\u2028\x85\x0cb", "\U0001f600"])
def test_characters_written_raw_in_a_string_are_kept(text):
    ((_, body),) = read(LINE.replace("Hello", text).encode())

    assert body["messages"][0]["content"] == text


def test_a_long_line_costs_only_itself_and_numbers_count_blank_lines():
    first, error, last = read(f"{LINE}\n\n{'x' * 7000}\n{LINE}".encode())

    assert (first[0], error.code, error.line, last[0]) == ("a", "line_too_long", 3, "a")


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (f"{LINE}\n".encode() * 51, "too_many_tasks"),
        (f"{LINE}\r".encode("utf-16-le") * 51, "too_many_tasks"),
        (gzip.compress(b" " * 10**6), "file_too_large"),
        (b"\n" * 10_000, "too_many_tasks"),
    ],
)
def test_a_file_over_a_limit_is_refused_before_any_line_is_given(data, code):
    assert [error.code for error in read(data)] == [code]


def test_a_file_at_the_limit_is_read_whole_despite_blank_lines():
    assert len(read(f"{LINE}\r\n\r\n".encode("utf-16") * 50)) == 50
