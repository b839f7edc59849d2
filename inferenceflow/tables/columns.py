"""The columns that a task adds to a table: their names, their types, and each row's values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inferenceflow.tables.answers import Answer
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.prompt import plain_name
from inferenceflow.tables.schema import (
    ColumnType,
    converted,
    defaults_of,
    type_of,
    unwrapped,
    well_formed,
)
from inferenceflow.tables.table import numbered
from inferenceflow.tables.task import Task


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType


class NewColumns:
    def __init__(self, task: Task, existing: Sequence[str]) -> None:
        self._task = task
        self._type = "string" if task.schema is None else type_of(unwrapped(task.schema))
        self._defaults = {} if task.schema is None else defaults_of(unwrapped(task.schema))
        fields = self._type if isinstance(self._type, dict) else {"answer": self._type}
        typed = [*fields.items(), ("finish_reason", "string"), ("error", "string")]
        if task.embed is not None:
            typed = [("embedding", "vector"), ("error", "string")]
        names = _names([name for name, _ in typed], task, existing)
        self.columns = [Column(name, each) for name, (_, each) in zip(names, typed, strict=True)]

    def values(self, answer: Answer) -> list[Any]:
        """Return a value for each column. The last is the row's error, or None."""
        if answer.error:
            return [*[None] * (len(self.columns) - 1), well_formed(answer.error)]
        if self._task.embed is not None:
            return [answer.vector, None if answer.vector else "The answer is not one vector."]
        reason = answer.finish_reason or None
        try:
            return [*self._parsed(answer.text), reason, None]
        except (ValueError, RecursionError):
            wanted = "the choices" if self._task.choices else "the schema"
            cause = (
                "was cut at the output limit" if answer.is_truncated else f"does not fit {wanted}"
            )
            # The text was paid for, so it is kept.
            error = well_formed(f"The answer {cause}: {answer.text}")
            return [*[None] * (len(self.columns) - 2), reason, error]

    def _parsed(self, text: str) -> list[Any]:
        if choices := self._task.choices:
            return [choices[[choice.strip() for choice in choices].index(text)]]
        if self._task.schema is None:
            return [well_formed(text)]
        value = json.loads(text, strict=False)
        if not isinstance(self._type, dict):
            return [converted(value, self._type)]
        if not isinstance(value, dict | None):
            raise ValueError(value)
        given = self._defaults | (value or {})
        return list(converted(given, self._type).values())


def _names(defaults: list[str], task: Task, existing: Sequence[str]) -> list[str]:
    """Name the columns. A default name that is taken gets a number, as in `answer_2`."""
    taken, given = set(map(plain_name, existing)), _given(defaults, task.new_columns)
    for name in given.values():
        if not name.strip() or plain_name(name) in taken:
            raise TableError(f"A new column cannot be named {name!r}: it is empty or taken.")
        taken.add(plain_name(name))
    if task.schema is None and not given:  # One number for all, to show that they belong together.
        together = zip(*map(numbered, defaults), strict=True)
        return list(next(filter(taken.isdisjoint, together)))
    names = []
    for index, default in enumerate(defaults):
        free = (name for name in numbered(default) if plain_name(name) not in taken)
        names.append(given.get(index) or next(free))
        taken.add(plain_name(names[-1]))
    return names


def _given(defaults: list[str], names: Sequence[str] | Mapping[str, str]) -> dict[int, str]:
    """Return the names that the user gave, by the position of their column."""
    listing = f"The new columns are: {', '.join(defaults)}."
    if not isinstance(names, Mapping):
        if len(names) > len(defaults):
            raise TableError(f"There are more names than new columns. {listing}")
        return dict(enumerate(names))
    if unknown := [old for old in names if old not in defaults]:
        raise TableError(f"There is no new column {unknown[0]!r} to name. {listing}")
    return {defaults.index(old): new for old, new in names.items()}
