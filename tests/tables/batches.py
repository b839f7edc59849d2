"""Tables with a task, and made-up outcomes for them."""

import io
import json
import tempfile
from pathlib import Path

from inferenceflow.tables.batch import TableBatch
from inferenceflow.tables.formats import open_table
from inferenceflow.tables.task import Task


def batch_of(content, name, folder, *, sample=None, encoding=None, sheet=None, **task):
    source = io.BytesIO(content.encode() if isinstance(content, str) else content)
    folder, task = Path(tempfile.mkdtemp(dir=folder)), Task(**task)
    table = open_table(source, name, folder, task=task, encoding=encoding, sheet=sheet, warn=print)
    return TableBatch(table, task, sample=sample, warn=print)


def prompts(batch):
    return [prompt for _, prompt in batch.prompts() if prompt is not None]


def outcome(answer, finish_reason="stop"):
    if isinstance(answer, dict):
        return answer
    choice = {"message": {"content": answer}, "finish_reason": finish_reason}
    return {"response": {"body": {"choices": [choice]}}}


def outcomes(batch, answers):
    """Give each sent row the next answer, or for None no outcome. They come in reverse order."""
    sent = [row for row, prompt in batch.prompts() if prompt is not None]
    return [
        json.dumps({"custom_id": f"row-{row.number}", **outcome(answer)}).encode()
        for row, answer in zip(sent, answers, strict=True)
        if answer is not None
    ][::-1]


def written(batch, answers, format=None):
    file = io.BytesIO()
    batch.write_results(outcomes(batch, answers), file, format)
    return file.getvalue()
