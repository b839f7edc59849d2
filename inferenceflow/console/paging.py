"""Pages of a list, by a cursor and not an offset, so that the last is as quick as the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from django.db.models import QuerySet
from django.http import HttpRequest

T = TypeVar("T")
PAGE_ROWS = 25


@dataclass(frozen=True, slots=True)
class Cursor:
    """Where a page begins, by the key of the row next to it."""

    key: int | None
    is_backwards: bool

    @classmethod
    def of(cls, request: HttpRequest) -> Self:
        is_backwards = "before" in request.GET
        text = request.GET.get("before" if is_backwards else "after", "")
        is_key = text.isdecimal() and len(text) < 19
        return cls(int(text) if is_key else None, is_backwards and is_key)

    def apply(self, rows: "QuerySet[Any, T]", ordering: str) -> "QuerySet[Any, T]":
        """The page's rows and one more, the nearest first. `ordering` is as for `order_by`."""
        field = ordering.removeprefix("-")
        descends = ordering.startswith("-") != self.is_backwards
        if self.key is not None:
            rows = rows.filter(**{f"{field}__{'lt' if descends else 'gt'}": self.key})
        return rows.order_by(f"-{field}" if descends else field)[: PAGE_ROWS + 1]


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    rows: list[T]
    before: int | None  # The cursors of its neighbours, if it has them.
    after: int | None

    @classmethod
    def of(cls, found: Sequence[T], cursor: Cursor, key: Callable[[T], int]) -> Self:
        rows, has_more = list(found[:PAGE_ROWS]), len(found) > PAGE_ROWS
        has_earlier, has_later = cursor.key is not None, has_more
        if cursor.is_backwards:
            rows.reverse()
            has_earlier, has_later = has_more, True
        if not rows:
            return cls([], None, None)
        return cls(
            rows, key(rows[0]) if has_earlier else None, key(rows[-1]) if has_later else None
        )


def newest_first(request: HttpRequest, rows: "QuerySet[Any]") -> Page[Any]:
    cursor = Cursor.of(request)
    return Page.of(list(cursor.apply(rows, "-pk")), cursor, lambda row: row.pk)
