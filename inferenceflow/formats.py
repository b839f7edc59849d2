"""The two forms in which commands print their results."""

from collections.abc import Iterable, Sequence

import msgspec


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int | None = None) -> str:
    """Never wraps or cuts a cell, so that ids can be copied. Columns after `left` are numbers."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def padded(index: int, cell: str) -> str:
        return (str.ljust if left is None or index < left else str.rjust)(cell, widths[index])

    return "\n".join("  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines)


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()
