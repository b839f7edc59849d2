"""The steps from an uploaded file to a batch file, and from a job's results back to a table."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath

from django.conf import settings
from django.core.files import File
from django.core.files.base import ContentFile

from billing import rates
from billing.errors import ConflictError, DomainError, TooLargeError
from inferenceflow.console import prompts
from inferenceflow.console.excerpts import excerpt
from inferenceflow.console.models import AnswerTable, Draft, Step, Upload
from inferenceflow.tables import formats
from inferenceflow.tables.attaching import Uploader
from inferenceflow.tables.batch import TableBatch
from inferenceflow.tables.endpoints import body_of, endpoint_of
from inferenceflow.tables.images import holds_image
from inferenceflow.tables.table import Table, as_text
from inferenceflow.tables.task import Task
from scheduling.catalog.served_models import offered_models
from scheduling.files import store
from scheduling.intake.reader import TextLine
from scheduling.intake.sampling import estimate_file
from scheduling.intake.submission import Submission, submit_job
from scheduling.models import Job, StoredFile
from scheduling.policy.durations import format_duration

SAMPLE_ROWS = 5
_SHOWN_COLUMNS = 200
_CELL_CHARACTERS = 200
_PART_BYTES = 100  # Of a content part that names an uploaded file.


def read_upload(upload: Upload) -> None:
    """Find out whether the upload is a table or a batch file, and note its first rows."""
    with store.open_file(_unexpired(upload.file)) as stream:
        start = stream.read(formats.START_BYTES)
    if formats.is_table(upload.file.filename, start):
        with _opened(upload.file, None, upload) as (table, _):
            rows = (row.cells for row in table.rows() if not table.is_spacer(row))
            first = [table.padded(cells) for cells in itertools.islice(rows, SAMPLE_ROWS)]
            upload.columns, upload.row_count = table.columns, len(first) + sum(1 for _ in rows)
        held = {n for cells in first for n, cell in enumerate(cells) if holds_image(cell)}
        upload.image_columns = sorted(held.union(table.image_columns))
    else:
        lines = prompts.lines_of(upload.file)
        head = list(itertools.islice(lines, SAMPLE_ROWS))
        first = [[prompts.fields_of(n).get("custom_id"), prompts.prompt_of(n).text] for n in head]
        upload.columns, upload.row_count = (
            ["custom_id", "prompt"],
            len(head) + sum(1 for _ in lines),
        )
        upload.endpoint = _endpoint_of(head)
    if not first:
        raise DomainError("It has no rows.")
    upload.columns = [excerpt(name, _CELL_CHARACTERS) for name in upload.columns[:_SHOWN_COLUMNS]]
    upload.first_rows = [list(map(_shown, cells[: len(upload.columns)])) for cells in first]


def _shown(cell: object) -> str:
    return "(image)" if holds_image(cell) else excerpt(as_text(cell), _CELL_CHARACTERS)


def _endpoint_of(lines: list[TextLine]) -> str:
    requests = list(map(prompts.fields_of, lines))
    names = [body_of(request).get("model") for request in requests]

    def model_embeds() -> bool:
        return any(m.name in names and m.current_revision.embedding_size for m in offered_models())

    endpoint = endpoint_of(requests, model_embeds=model_embeds)
    return endpoint if endpoint in Job.Endpoint.values else Job.Endpoint.CHAT


def prepare_draft(draft: Draft) -> None:
    """Write the draft's batch file. Submit a sample, in the quickest tier."""
    if draft.batch_file is None:
        draft.batch_file = _table_requests(draft) if draft.upload.is_table else _own_lines(draft)
        draft.save(update_fields=["batch_file"])  # Another attempt must submit the same file.
    if draft.is_sample:
        model = estimate_file(draft.batch_file, draft.endpoint).model
        window = format_duration(rates.tiers_of(model.name)[0].window)
        name = {"name": f"{draft.upload.file.filename} (sample)"}
        draft.sample_job = submit_job(
            draft.api_key or draft.tenant,
            Submission(draft.batch_file.public_id, draft.endpoint, window, metadata=name),
            idempotency_key=draft.public_id,
        )


def _own_lines(draft: Draft) -> StoredFile:
    file = _unexpired(draft.upload.file)
    if not draft.is_sample:
        draft.request_count = draft.upload.row_count
        return file
    with tempfile.TemporaryFile() as sample:
        for line in itertools.islice(prompts.lines_of(file), SAMPLE_ROWS):
            sample.write(line.text.encode(errors="surrogatepass") + b"\n")
        sample.flush()
        return _save_batch_file(draft, File(sample, "sample"))


def _table_requests(draft: Draft) -> StoredFile:
    with _batch_of(draft, draft) as (batch, folder):
        batch.check_output(batch.table.format)
        _check_size(batch)
        draft.request_count = batch.request_count
        limits = {"line_bytes": settings.MAX_LINE_BYTES, "file_bytes": settings.MAX_FILE_BYTES}
        uploader, path = Uploader(partial(_save_image, draft), **limits), folder / "requests.jsonl"
        batch.write_requests(path, model=draft.model, attacher=uploader)
        with path.open("rb") as requests:
            return _save_batch_file(draft, File(requests))


def _check_size(batch: TableBatch) -> None:
    """Refuse too large a batch before writing it: a long prompt multiplies a table's size."""
    if batch.request_count > settings.MAX_FILE_LINES:
        raise TooLargeError(f"A batch has at most {settings.MAX_FILE_LINES:,} rows: split it.")
    fixed = len(json.dumps(batch.task.body("")))
    parts = ([each] if isinstance(each, str) else each for _, each in batch.prompts() if each)
    sizes = (
        fixed + sum(len(p) if isinstance(p, str) else _PART_BYTES for p in each) for each in parts
    )
    if any(total > settings.MAX_FILE_BYTES for total in itertools.accumulate(sizes)):
        limit = f"{settings.MAX_FILE_BYTES:,} bytes"
        raise TooLargeError(f"With this prompt, the requests take over {limit}: split the table.")


def _save_image(draft: Draft, name: str, content: bytes) -> str:
    purpose = StoredFile.Purpose.VISION
    return store.save_upload(
        draft.tenant, ContentFile(content), filename=name, purpose=purpose
    ).public_id


def _save_batch_file(draft: Draft, content: "File[bytes]") -> StoredFile:
    name = f"{draft.upload.file.filename}.{'sample' if draft.is_sample else 'requests'}.jsonl"
    return store.save_upload(draft.tenant, content, filename=name)


def write_answers(answers: AnswerTable) -> None:
    """Write the uploaded table again, in its own format, with the job's answers as new columns."""
    with _batch_of(answers.draft, answers) as (batch, folder):
        answers.warnings.clear()  # The draft has shown those about the table.
        stem = PurePath(answers.draft.upload.file.filename.removesuffix(".gz")).stem[:200]
        file = StoredFile(
            tenant=answers.tenant,
            purpose=StoredFile.Purpose.BATCH_OUTPUT,
            filename=f"{stem}.answers.{batch.table.format}",
        )
        with (folder / "answers").open("w+b") as written:
            batch.write_results(_outcomes(answers.job), written)
            written.flush()
            lifetime = answers.job.output_expires_after
            store.write_content(file, File(written), name=file.public_id, expires_after=lifetime)
    file.save()
    answers.file = file


def _outcomes(job: Job) -> Iterator[bytes]:
    """The result lines of the jobs that this one retried, and then its own."""
    if job.retry_of:
        yield from _outcomes(job.retry_of)
    for file in filter(None, [job.error_file, job.output_file]):
        with store.open_file(_unexpired(file)) as lines:
            yield from iter(lines.readline, b"")


@contextlib.contextmanager
def _batch_of(draft: Draft, step: Step) -> Iterator[tuple[TableBatch, Path]]:
    with _opened(draft.upload.file, draft.task, step) as (table, folder):
        sample = SAMPLE_ROWS if draft.is_sample else None
        yield TableBatch(table, draft.task, sample=sample, warn=step.warnings.append), folder


@contextlib.contextmanager
def _opened(file: StoredFile, task: Task | None, step: Step) -> Iterator[tuple[Table, Path]]:
    """The table in a stored file, and a temporary folder. Its warnings go to `step`."""
    with tempfile.TemporaryDirectory() as name, store.open_file(_unexpired(file)) as stream:
        folder, limit, warn = Path(name), settings.MAX_FILE_BYTES, step.warnings.append
        table = formats.open_table(
            stream, file.filename, folder, task=task, max_bytes=limit, warn=warn
        )
        yield table, folder


def _unexpired(file: StoredFile) -> StoredFile:
    if not store.files_of(file.tenant).filter(pk=file.pk).exists():
        raise ConflictError(f"The file {file.filename} has expired or was deleted.")
    return file
