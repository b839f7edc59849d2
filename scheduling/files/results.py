"""Render a job's outcomes as the lines of OpenAI's output and error files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from django.core.files import File
from django.db import connection, transaction
from django.db.models import BooleanField, Func, IntegerField, Q, QuerySet
from django.db.models.expressions import RawSQL

from billing.errors import DomainError, NotFoundError
from scheduling.files.store import map_in_threads, write_content
from scheduling.models import Job, Outcome, StoredFile

_PAGE_ROWS = 2000
_PAGE_BYTES = 8 * 2**20  # One answer, such as a list of embeddings, may take megabytes.
_SPOOL_BYTES = 4 * 2**20
_LINE_FIELDS = ("line", "custom_id", "status_code", "body")  # What `result_line` takes.
BODY_BYTES = Func("body", function="octet_length", output_field=IntegerField())


class ResultLine(NamedTuple):
    number: int
    json: str


class ResultFile(NamedTuple):
    job: Job
    kind: str  # "output" or "error".

    @property
    def outcomes(self) -> QuerySet[Outcome]:
        answered = Q(error_code="")
        chosen = answered if self.kind == "output" else ~answered
        return self.job.outcomes.filter(chosen).order_by("line")


@contextmanager
def in_index_order() -> Iterator[None]:
    """Disable sorts: on stale statistics PostgreSQL would read the whole job for each page."""
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL enable_sort = off; SET LOCAL enable_incremental_sort = off")
        yield


def line_id(job: Job, number: int | str) -> str:
    return f"batch_req_{job.public_id.removeprefix('batch_')}_{number}"


def result_line(job: Job, line: int, custom_id: str, status_code: int | None, body: str) -> str:
    """One line of a result file. `custom_id` and `body` are JSON already, and are not parsed."""
    identity = line_id(job, line)
    start = f'{{"id":"{identity}","custom_id":{custom_id}'
    if status_code is None:
        return f'{start},"response":null,"error":{body}}}'
    request_id = identity.removeprefix("batch_")
    response = f'{{"status_code":{status_code},"request_id":"{request_id}","body":{body}}}'
    return f'{start},"response":{response},"error":null}}'


def finished_lines(job: Job, *, after: str, limit: int) -> tuple[list[ResultLine], bool]:
    """A page of the lines that finished after the one with id `after`, and whether more follow.

    A job's outcomes are written under its lock, so a new one never sorts before one already read.
    """
    if job.purged_at:
        message = (
            "The batch's results were deleted when one of its result files expired or was deleted."
        )
        raise NotFoundError(message, code="results_deleted")
    # Until validation has finished, it may restart and rewrite its rejected lines.
    is_validated = job.validated_at and job.status != Job.Status.VALIDATING
    outcomes = Outcome.objects.all() if is_validated else Outcome.objects.none()
    position = _position(job, outcomes, after) if after else 0
    # Given `job = N AND id > M`, PostgreSQL may walk all later jobs' rows by the primary key.
    is_later = RawSQL("(job_id, id) > (%s, %s)", [job.pk, position], output_field=BooleanField())
    return _page(job, outcomes.filter(is_later, job__lte=job.pk).order_by("job_id", "pk"), limit)


@in_index_order()
def _position(job: Job, outcomes: QuerySet[Outcome], after: str) -> int:
    number = after.removeprefix(line_id(job, ""))
    if number != after and number.isdecimal():
        onward = outcomes.filter(job=job, line__gte=int(number)).order_by("line")
        if (found := onward.only("line").first()) and found.line == int(number):
            return found.pk
    raise DomainError(f"{after!r} is not an id from this list.", param="after")


@in_index_order()
def _page(job: Job, outcomes: QuerySet[Outcome], limit: int) -> tuple[list[ResultLine], bool]:
    sizes = list(outcomes.values_list(BODY_BYTES, flat=True)[: limit + 1])
    if not sizes:
        return [], False
    count = max(1, sum(total <= _PAGE_BYTES for total in accumulate(sizes[:limit])))
    rows = outcomes.values_list(*_LINE_FIELDS)[:count]
    return [ResultLine(row[0], result_line(job, *row)) for row in rows], len(sizes) > count


def write_result_files(jobs: Sequence[Job]) -> dict[ResultFile, StoredFile]:
    """Write each output and error file that has a line, in input order. Returns unsaved rows.

    If there are several jobs, their results must be small: they are read in one query.
    """
    files = [ResultFile(job, "output") for job in jobs if job.answered_requests]
    files += [ResultFile(job, "error") for job in jobs if job.failed_requests]
    if len(jobs) == 1:
        return {file: _write(file, _pages(file.job, file.outcomes)) for file in files}
    lines = _small_results(jobs)
    rows = map_in_threads(lambda file: _write(file, lines[file]), files)
    return dict(zip(files, rows, strict=True))


def _small_results(jobs: Sequence[Job]) -> dict[ResultFile, list[str]]:
    by_id, lines = {job.pk: job for job in jobs}, defaultdict(list)
    outcomes = Outcome.objects.filter(job__in=jobs).order_by("line")
    for job_id, error_code, *row in outcomes.values_list("job", "error_code", *_LINE_FIELDS):
        file = ResultFile(by_id[job_id], "error" if error_code else "output")
        lines[file].append(f"{result_line(file.job, *row)}\n")
    return lines


def _write(result: ResultFile, texts: Iterable[str]) -> StoredFile:
    job, kind = result
    name, purpose = f"{job.public_id}_{kind}.jsonl", StoredFile.Purpose.BATCH_OUTPUT
    file = StoredFile(tenant_id=job.tenant_id, purpose=purpose, filename=name)
    with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        for text in texts:
            spool.write(_escape_line_separators(text).encode())
        content = File(spool, name)
        content.size = spool.tell()
        write_content(file, content, name=name, expires_after=job.output_expires_after)
    return file


def _pages(job: Job, outcomes: QuerySet[Outcome]) -> Iterator[str]:
    # Short queries, since one long-open transaction would slow the dispatcher's queries.
    rest, has_more = outcomes, True
    while has_more:
        lines, has_more = _page(job, rest, _PAGE_ROWS)
        yield "".join(f"{line.json}\n" for line in lines)
        if has_more:
            rest = outcomes.filter(line__gt=lines[-1].number)


def _escape_line_separators(text: str) -> str:
    """Escape the Unicode line breaks that JSON allows raw, but `str.splitlines` splits at."""
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text
