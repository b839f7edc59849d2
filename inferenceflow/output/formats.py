"""Formats commands' results as tables, JSON and CSV cells."""

import re
from collections.abc import Iterable, Sequence

import msgspec

# Spreadsheets skip leading blanks, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|[\s\x00\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)?%?")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int | None = None) -> str:
    """Align a table without cutting cells, so ids can be copied. From `left` on, align right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def padded(index: int, cell: str) -> str:
        return (str.ljust if left is None or index < left else str.rjust)(cell, widths[index])

    return "\n".join("  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines)


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def csv_text(text: str) -> str:
    """Escape a cell against formula injection, so that a spreadsheet never evaluates it."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text
