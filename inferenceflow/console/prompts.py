"""Finds the prompts of a job's lines, to show them beside their answers."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from inferenceflow.console.excerpts import excerpt
from inferenceflow.console.models import PromptIndex, PromptPage
from inferenceflow.tables.outcomes import parse_object
from inferenceflow.tables.table import as_text
from scheduling.files.store import open_file
from scheduling.intake.reader import TextLine, read_lines
from scheduling.intake.validation import file_limits
from scheduling.models import StoredFile

_PROMPT_CHARACTERS = 2000
_PAGES_PER_INSERT = 50


def lines_of(file: StoredFile) -> Iterator[TextLine]:
    """The readable lines of a batch file, numbered as validation numbers them."""
    with open_file(file) as stream:
        lines = read_lines(stream, file_limits(), precheck=False)
        yield from (line for line in lines if isinstance(line, TextLine))


def fields_of(line: TextLine) -> dict[str, Any]:
    return parse_object(line.text.encode(errors="replace"))


def prompt_of(line: TextLine) -> str:
    """A request's last message, prompt, input or query. If it has none, the line itself."""
    match fields_of(line).get("body"):
        case {"messages": [*_, {"content": content}]} | {"input": [*_, {"content": content}]}:
            text = _content_text(content)
        case {"prompt": given} | {"input": given}:
            text = as_text(given)
        case {"query": given} | {"queries": given} | {"text_1": given} | {"data_1": given}:
            text = as_text(given)
        case _:
            text = line.text
    return excerpt(text, _PROMPT_CHARACTERS)


def _content_text(content: object) -> str:
    if not isinstance(content, list):
        return as_text(content)
    return "\n".join(as_text(part.get("text")) for part in content if isinstance(part, dict))


def read_prompts(file: StoredFile, numbers: Collection[int]) -> dict[int, str]:
    """The prompts of some lines of a small file, by line number."""
    return {line.number: prompt_of(line) for line in lines_of(file) if line.number in numbers}


def indexed_prompts(index: PromptIndex, numbers: Collection[int]) -> dict[int, str]:
    """The prompts of some lines of a large file, as far as it has been indexed."""
    pages = index.pages.filter(number__in={number // PromptPage.LINES for number in numbers})
    return {int(line): text for page in pages for line, text in page.prompts.items()}


def build_index(index: PromptIndex) -> None:
    groups = itertools.groupby(lines_of(index.file), lambda line: line.number // PromptPage.LINES)
    pages = (
        PromptPage(index=index, number=number, prompts={n.number: prompt_of(n) for n in lines})
        for number, lines in groups
    )
    while some := list(itertools.islice(pages, _PAGES_PER_INSERT)):
        PromptPage.objects.bulk_create(some, ignore_conflicts=True)  # An earlier attempt's stay.
