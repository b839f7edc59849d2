"""A prompt template whose `{name}` placeholders are filled from a row."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.images import ImageCell

Content = str | list[str | ImageCell]  # A filled prompt: a list if it has images.

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_PLACEHOLDER_OR_DOUBLED = re.compile(r"\{\{|\}\}|" + _PLACEHOLDER.pattern)
_POSITION = re.compile(r"#([1-9][0-9]{0,5})")
# Other text in braces, such as an example of JSON, is kept as it is, not reported as a column.
_LIKE_A_NAME = re.compile(r"""\s*#?\w[^"':|,\n]*""")


@dataclass(frozen=True)
class Prompt:
    parts: tuple[str | int, ...]  # Text, or the index of a column.
    image_columns: tuple[int, ...] = ()

    @property
    def columns(self) -> list[int]:
        return [part for part in self.parts if isinstance(part, int)]

    def fill(self, cells: Mapping[int, str | ImageCell]) -> Content:
        joined: list[str | ImageCell] = []
        for part in self.parts:
            filled = cells[part] if isinstance(part, int) else part
            if joined and isinstance(joined[-1], str) and isinstance(filled, str):
                joined[-1] += filled
            else:
                joined.append(filled)
        match joined:
            case [str(text)]:
                return text
        return [each for each in joined if not isinstance(each, str) or each.strip()]


def bind(
    template: str,
    header: Sequence[str],
    *,
    images: Sequence[str] = (),
    known_images: tuple[int, ...] = (),
) -> Prompt:
    """Find the template's columns. Images that it has no place for go before it.

    `images` names columns of images. If it is empty, those are the `known_images` that the
    template names, or all of them if it names none.
    """
    parts = _parts(template, header)
    given = tuple(dict.fromkeys(bind_column(name, header).columns[0] for name in images))
    chosen = given or tuple(index for index in known_images if index in parts) or known_images
    prompt = Prompt((*(index for index in chosen if index not in parts), *parts), chosen)
    if not prompt.columns:
        raise TableError(
            f"The prompt must name a column in braces. {_listing(header)}",
            hint=f"Give one such as --prompt 'Classify: {_example(header)}'.",
        )
    return prompt


def bind_column(name: str, header: Sequence[str]) -> Prompt:
    index = _find(name, header)
    if index is None:
        raise TableError(f"There is no column {name!r}. {_listing(header)}")
    return Prompt((index,))


def plain_name(name: str) -> str:
    """Normalize a column's name, so that names which look alike in a spreadsheet are equal."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _parts(template: str, header: Sequence[str]) -> tuple[str | int, ...]:
    # JSON may end with }} but never holds {{, so only that shows that braces were doubled.
    pattern = _PLACEHOLDER_OR_DOUBLED if "{{" in template else _PLACEHOLDER
    parts: list[str | int] = []
    end = 0
    for match in pattern.finditer(template):
        parts.append(template[end : match.start()])
        parts.append(match[0][0] if match[1] is None else _resolve(match[1], header))
        end = match.end()
    return (*parts, template[end:])


def _find(name: str, header: Sequence[str]) -> int | None:
    alike = [n for n, column in enumerate(header) if plain_name(column) == plain_name(name) != ""]
    found = [n for n in alike if header[n] == name] or alike
    if len(found) == 1:
        return found[0]
    if found:
        choices = " or ".join(f"{{#{index + 1}}}" for index in found)
        raise TableError(f"Several columns are named {name!r}; write {choices} in the prompt.")
    if (position := _POSITION.fullmatch(name)) and int(position[1]) <= len(header):
        return int(position[1]) - 1
    return None


def _resolve(name: str, header: Sequence[str]) -> str | int:
    if (index := _find(name, header)) is not None:
        return index
    if _LIKE_A_NAME.fullmatch(name):
        raise TableError(
            f"There is no column {name!r}. {_listing(header)}"
            f" If the braces are meant as text, double them: {{{{{name}}}}}."
        )
    return f"{{{name}}}"


def _example(header: Sequence[str]) -> str:
    name = header[-1].strip()
    return f"{{{name}}}" if re.fullmatch(r"[\w ]{1,40}", name) else f"{{#{len(header)}}}"


def _listing(header: Sequence[str]) -> str:
    names = ", ".join(repr(name[:60]) for name in header[:40])
    return f"The columns are: {names}{', and more' if header[40:] else ''}."
