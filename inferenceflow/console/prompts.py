"""Finds the prompts of a job's lines, to show them beside their answers."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import IO, Any

from django.conf import settings

from inferenceflow.console.excerpts import excerpt
from inferenceflow.console.models import PromptIndex, PromptPage, is_large
from inferenceflow.tables.outcomes import parse_object
from inferenceflow.tables.table import as_text
from scheduling.files.store import open_file
from scheduling.intake.reader import TextLine, read_lines
from scheduling.intake.validation import file_limits
from scheduling.models import Job, StoredFile
from scheduling.prompts.bodies import ATTACHMENT_PARTS

_PROMPT_CHARACTERS = 2000
_NAME_CHARACTERS = 100
_SHOWN_IMAGES = 4
_PAGES_PER_INSERT = 50


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    image_names: Sequence[str] = ()  # Of its first images and PDFs.
    image_count: int = 0
    offset: int | None = None  # Of its line in a large file, from which its images are read.

    @property
    def more_images(self) -> int:
        return self.image_count - len(self.image_names)


def lines_of(file: StoredFile) -> Iterator[TextLine]:
    """The readable lines of a batch file, numbered as validation numbers them."""
    with open_file(file) as stream:
        lines = read_lines(stream, file_limits(), precheck=False)
        yield from (line for line in lines if isinstance(line, TextLine))


def fields_of(line: TextLine) -> dict[str, Any]:
    return parse_object(line.text.encode(errors="replace"))


def prompt_of(line: TextLine) -> Prompt:
    """A request's last message, prompt, input or query. If it has none, the line itself."""
    names: list[str] = []
    match fields_of(line).get("body"):
        case {"messages": [*_, {"content": content}] as turns} | {
            "input": [*_, {"content": content}] as turns
        }:
            text, names = _content_text(content), _image_names(turns)
        case {"prompt": given} | {"input": given}:
            text = as_text(given)
        case {"query": given} | {"queries": given} | {"text_1": given} | {"data_1": given}:
            text = as_text(given)
        case _:
            text = line.text
    return Prompt(excerpt(text, _PROMPT_CHARACTERS), names[:_SHOWN_IMAGES], len(names))


def _content_text(content: object) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = (as_text(part.get("text")).strip("\n") for part in content if isinstance(part, dict))
    return "\n".join(filter(None, texts))


def _image_names(turns: list[Any]) -> list[str]:
    """The filename of each image or PDF in a chat, or "" for one that has none."""
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    names = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") in ATTACHMENT_PARTS:
            fields = part["file"] if isinstance(part.get("file"), dict) else part
            names.append(excerpt(as_text(fields.get("filename")), _NAME_CHARACTERS))
    return names


def needs_index(job: Job) -> bool:
    """Whether the job's file is too large to read for each page."""
    return is_large(job.input_file) or job.unpacks_large


def read_prompts(file: StoredFile, numbers: Collection[int]) -> dict[int, Prompt]:
    """The prompts of some lines of a small file, by line number."""
    return {line.number: prompt_of(line) for line in lines_of(file) if line.number in numbers}


def indexed_prompts(file: StoredFile, numbers: Collection[int]) -> dict[int, Prompt]:
    """The prompts of some lines of a large file, as far as it has been indexed."""
    wanted = {number // PromptPage.LINES for number in numbers}
    return {
        int(line): Prompt(saved) if isinstance(saved, str) else Prompt(**saved)
        for page in PromptPage.objects.filter(index__file=file, number__in=wanted)
        for line, saved in page.prompts.items()
    }


def request_of(job: Job, number: int) -> dict[str, Any]:
    """The fields of a line that has images. Empty if it cannot be found quickly."""
    if not needs_index(job):
        lines = lines_of(job.input_file)
        return next((fields_of(line) for line in lines if line.number == number), {})
    prompt = indexed_prompts(job.input_file, [number]).get(number)
    if prompt is None or prompt.offset is None:
        return {}
    with open_file(job.input_file) as stream:
        stream.seek(prompt.offset)
        return parse_object(stream.readline(settings.MAX_LINE_BYTES))


def build_index(index: PromptIndex) -> None:
    groups = itertools.groupby(_indexed(index.file), lambda each: each[0] // PromptPage.LINES)
    pages = (PromptPage(index=index, number=n, prompts=dict(saved)) for n, saved in groups)
    while some := list(itertools.islice(pages, _PAGES_PER_INSERT)):
        PromptPage.objects.bulk_create(some, ignore_conflicts=True)  # An earlier attempt's stay.


def _indexed(file: StoredFile) -> Iterator[tuple[int, object]]:
    with open_file(file) as stream:
        stored = _stored_lines(stream)
        for line in lines_of(file):
            prompt = prompt_of(line)
            if not prompt.image_count:
                yield line.number, prompt.text
                continue
            start, raw = next(((s, r) for n, s, r in stored if n == line.number), (0, b""))
            within = raw.find(line.text.encode(errors="replace"))  # Not if it is gzip or UTF-16.
            yield line.number, asdict(prompt) | {"offset": start + within if within >= 0 else None}


def _stored_lines(stream: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """Each line's number, offset and bytes, as they are stored. A long one comes in pieces."""
    number, offset = 1, 0
    while raw := stream.readline(settings.MAX_LINE_BYTES):
        yield number, offset, raw
        number, offset = number + raw.endswith(b"\n"), offset + len(raw)
