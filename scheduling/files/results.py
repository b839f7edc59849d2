"""A job's outcomes as the lines of OpenAI's output and error files."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

from django.core.files import File
from django.db.models import QuerySet

from scheduling.files.store import write_content
from scheduling.models import Job, Outcome, StoredFile

_PAGE_ROWS = 500
_SPOOL_BYTES = 4 * 2**20


def result_line(job: Job, line: int, custom_id: str, status_code: int | None, body: str) -> str:
    """`custom_id` and `body` are JSON already, so an answer is never parsed again."""
    suffix = f"{job.public_id.removeprefix('batch_')}_{line}"
    start = f'{{"id":"batch_req_{suffix}","custom_id":{custom_id}'
    if status_code is None:
        return f'{start},"response":null,"error":{body}}}'
    response = f'{{"status_code":{status_code},"request_id":"req_{suffix}","body":{body}}}'
    return f'{start},"response":{response},"error":null}}'


def write_result_files(job: Job) -> tuple[StoredFile | None, StoredFile | None]:
    """The output and the error file, in input order and not yet saved. An empty one is None."""
    answers, failures = job.outcomes.filter(error_code=""), job.outcomes.exclude(error_code="")
    return (
        _write(job, "output", answers) if job.answered_requests else None,
        _write(job, "error", failures) if job.failed_requests else None,
    )


def _write(job: Job, kind: str, outcomes: QuerySet[Outcome]) -> StoredFile:
    name = f"{job.public_id}_{kind}.jsonl"
    file = StoredFile(
        tenant_id=job.tenant_id, purpose=StoredFile.Purpose.BATCH_OUTPUT, filename=name
    )
    with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        for page in _pages(job, outcomes):
            spool.write(_escape_line_separators(page).encode())
        content = File(spool, name)
        content.size = spool.tell()
        write_content(file, content, name=name, expires_after=job.output_expires_after)
    return file


def _pages(job: Job, outcomes: QuerySet[Outcome]) -> Iterator[str]:
    # Short queries, since one long-open transaction would slow the dispatcher's picks.
    rows = outcomes.order_by("line").values_list("line", "custom_id", "status_code", "body")
    last_line = 0
    while page := list(rows.filter(line__gt=last_line)[:_PAGE_ROWS]):
        last_line = page[-1][0]
        yield "".join(result_line(job, *row) + "\n" for row in page)


def _escape_line_separators(text: str) -> str:
    """JSON allows these raw in a string, but `str.splitlines` would cut a line at them."""
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text
