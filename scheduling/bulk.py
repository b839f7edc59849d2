"""Bulk inserts (COPY) and deletes for the two large tables, requests and outcomes."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from django.db import connection
from django.utils import timezone

from scheduling.models import (
    Attachment,
    Job,
    Outcome,
    PromptPrefix,
    RepeatedLine,
    Request,
    StoredFile,
)


class RequestRow(NamedTuple):
    job_id: int
    line: int
    custom_id: str
    body: str
    input_tokens: int
    output_limit: int
    prefix: bytes = b""
    size_bytes: int = 0
    digest: bytes | None = None
    token_ids: bytes | None = None
    shared_prefix_id: int | None = None


class OutcomeRow(NamedTuple):
    job_id: int
    line: int
    custom_id: str
    status_code: int | None
    error_code: str
    body: str
    input_tokens: int = 0
    output_tokens: int = 0


def add_requests(rows: Sequence[RequestRow]) -> None:
    if rows:
        _copy(Request._meta.db_table, RequestRow._fields, rows)


def add_outcomes(rows: Sequence[OutcomeRow]) -> None:
    if rows:
        _copy(Outcome._meta.db_table, OutcomeRow._fields, rows)


def array_of(numbers: Iterable[int]) -> str:
    """Format integers as a PostgreSQL array literal, since psycopg adapts a long list slowly."""
    return f"{{{','.join(map(str, numbers))}}}"


def not_run_body(code: str, message: str) -> str:
    return json.dumps({"code": code, "message": message})


def discard_lines(*jobs: Job) -> None:
    Request.objects.filter(job__in=jobs).delete()
    Outcome.objects.filter(job__in=jobs).delete()
    discard_shared_rows(*jobs)


def discard_shared_rows(*jobs: Job) -> None:
    """Delete the jobs' prefixes, repeated lines and images, once their requests are gone."""
    PromptPrefix.objects.filter(job__in=jobs).delete()
    RepeatedLine.objects.filter(job__in=jobs).delete()
    # The sweep then removes their bytes from storage.
    if StoredFile.objects.filter(images_of__in=jobs, deleted_at=None).update(
        deleted_at=timezone.now()
    ):
        Attachment.objects.filter(job__in=jobs).delete()


def _copy(table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    statement = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
    with (
        connection.cursor() as cursor,
        connection.wrap_database_errors,
        cursor.copy(statement) as copy,
    ):
        for row in rows:
            copy.write_row(row)
