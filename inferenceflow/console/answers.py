"""A page of a job's answers beside their prompts, in the order of its lines."""

import json
from dataclasses import dataclass
from typing import Any

from django.db.models import Case, F, QuerySet, TextField, Value, When

from inferenceflow.console import background, prompts
from inferenceflow.console.excerpts import excerpt
from inferenceflow.console.models import PromptIndex
from inferenceflow.console.paging import Cursor, Page
from inferenceflow.console.prompts import Prompt
from inferenceflow.tables.answers import Answer
from inferenceflow.tables.outcomes import parse_object
from scheduling.files import store
from scheduling.files.results import BODY_BYTES, in_index_order
from scheduling.intake.errors import LineError
from scheduling.models import Job, Outcome

ANSWERED, FAILED = "answered", "failed"  # Filters, beside each error code.
_MAX_BODY_BYTES = 2**19
_ANSWER_CHARACTERS = 8000
_TOO_LONG = "This answer is too large to show. It is in the download."


@dataclass(frozen=True, slots=True)
class AnswerRow:
    line: int
    custom_id: str
    prompt: Prompt | None  # None if it is unknown.
    text: str  # The answer, or the error's message.
    error_code: str
    is_truncated: bool


@dataclass(frozen=True, slots=True)
class Answers:
    page: Page[AnswerRow]
    awaits_prompts: bool


def answers_of(job: Job, cursor: Cursor, only: str = "") -> Answers:
    """`only` is `ANSWERED`, `FAILED` or an error code."""
    # Until validation has finished, it may restart and rewrite its rejected lines.
    has_outcomes = job.validated_at and job.status != Job.Status.VALIDATING and not job.purged_at
    found = _outcomes(job, cursor, only) if has_outcomes else []
    known, awaits_prompts = _prompts(job, {outcome["line"] for outcome in found})
    rows = [_row(outcome, known.get(outcome["line"])) for outcome in found]
    return Answers(Page.of(rows, cursor, lambda row: row.line), awaits_prompts)


def _outcomes(job: Job, cursor: Cursor, only: str) -> list[dict[str, Any]]:
    outcomes = job.outcomes.all()
    if only == ANSWERED:
        parts = [outcomes.filter(error_code="")] if job.answered_requests else []
    elif only:  # A query for each code, since the index holds each code's lines in order.
        codes = [code for code in job.errors_by_code if only in (FAILED, code)]
        parts = [outcomes.filter(error_code=code) for code in codes]
    else:
        parts = [outcomes]
    found = [outcome for part in parts for outcome in _fetch(part, cursor)]
    return sorted(found, key=lambda outcome: outcome["line"], reverse=cursor.is_backwards)


@in_index_order()
def _fetch(outcomes: QuerySet[Outcome], cursor: Cursor) -> list[Any]:
    body = Case(
        When(size__lte=_MAX_BODY_BYTES, then=F("body")), default=Value(""), output_field=TextField()
    )
    sized = outcomes.alias(size=BODY_BYTES).annotate(shown=body)
    columns = sized.values("line", "custom_id", "status_code", "error_code", "shown")
    return list(cursor.apply(columns, "line"))


def _row(outcome: dict[str, Any], prompt: Prompt | None) -> AnswerRow:
    custom_id = excerpt(json.loads(outcome["custom_id"]) or "", 100)
    answer = _answer(outcome)
    text = excerpt(str(answer.error or answer.text), _ANSWER_CHARACTERS)
    return AnswerRow(
        outcome["line"], custom_id, prompt, text, outcome["error_code"], answer.is_truncated
    )


def _answer(outcome: dict[str, Any]) -> Answer:
    if not outcome["shown"]:
        return Answer(_TOO_LONG)
    body = parse_object(outcome["shown"].encode())
    try:
        return Answer.of(
            {"response": {"body": body}} if outcome["status_code"] else {"error": body}
        )
    except (AttributeError, LookupError, TypeError, ValueError):  # A GPU host is not trusted.
        return Answer(outcome["shown"])


def _prompts(job: Job, numbers: set[int]) -> tuple[dict[int, Prompt], bool]:
    """The prompts of these lines that are known, and whether more will be."""
    file = job.input_file
    if not (numbers and store.files_of(job.tenant).filter(pk=file.pk).exists()):
        return {}, False
    if not prompts.needs_index(job):
        try:
            return prompts.read_prompts(file, numbers), False
        except (LineError, OSError):  # The limits were lowered, or the storage is down.
            return {}, False
    defaults = {"tenant_id": job.tenant_id, "is_large": True}
    index, is_new = PromptIndex.objects.get_or_create(file=file, defaults=defaults)
    if is_new:
        background.request_run(job.tenant_id, is_large=True)
    known = prompts.indexed_prompts(file, numbers)
    return known, not index.done_at and not numbers <= known.keys()
