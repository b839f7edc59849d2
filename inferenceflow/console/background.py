"""Runs the console's steps on the control worker's queues for inputs, small and large apart.

As for jobs, a message only says that a tenant has work, and a sweep repeats any that was lost. A
tenant has at most one step running in each queue, so it cannot occupy every process.
"""

import logging
from collections.abc import Callable
from typing import Any

from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.console import prompts, table_files
from inferenceflow.console.excerpts import excerpt
from inferenceflow.console.models import AnswerTable, Draft, PromptIndex, Step, Upload
from inferenceflow.tables.errors import TableError
from scheduling import notify
from scheduling.intake.errors import LineError
from scheduling.locks import try_task_lock
from scheduling.queues import Queue

logger = logging.getLogger(__name__)

RUN_TASK = "console.run_step"
MAX_ATTEMPTS = 3
_MESSAGE_CHARACTERS = 2000
_WORK: dict[Any, Callable[[Any], None]] = {  # By priority.
    Upload: table_files.read_upload,
    Draft: table_files.prepare_draft,
    AnswerTable: table_files.write_answers,
    PromptIndex: prompts.build_index,
}


def request_run(tenant_id: int, is_large: bool) -> None:
    notify.send_task(RUN_TASK, [tenant_id, is_large], Queue.of(results=False, large=is_large))


def request_due_runs() -> None:
    due = (kind.objects.filter(done_at=None).values_list("tenant", "is_large") for kind in _WORK)
    for tenant_id, is_large in set().union(*due):
        request_run(tenant_id, is_large)


def run_next(tenant_id: int, is_large: bool) -> None:
    with try_task_lock(f"console:{tenant_id}:{is_large}") as acquired:
        if not (acquired and (step := _next_step(tenant_id, is_large))):
            return
        is_done = _attempt(step)
    # After the lock, since a message that came meanwhile did nothing. The sweep retries a failure.
    if is_done and _next_step(tenant_id, is_large):
        request_run(tenant_id, is_large)


def _next_step(tenant_id: int, is_large: bool) -> Step | None:
    due = {"tenant": tenant_id, "is_large": is_large, "done_at": None}
    return next(filter(None, (kind.objects.filter(**due).first() for kind in _WORK)), None)


def _attempt(step: Step) -> bool:
    """Do the step, or record why it cannot be done. Returns False if it should be tried again."""
    step.attempts += 1  # Counted first, so that a file which kills the process runs out of them.
    step.save(update_fields=["attempts"])
    try:
        if step.attempts > MAX_ATTEMPTS:
            raise DomainError("The server failed at this file: try again, or tell the operator.")
        _WORK[type(step)](step)
    except (DomainError, LineError, TableError) as error:
        step.error = excerpt(str(error), _MESSAGE_CHARACTERS)
    except Exception:
        logger.exception("the console's work on %s failed", step)
        return False
    step.warnings = [excerpt(warning, _MESSAGE_CHARACTERS) for warning in step.warnings]
    step.done_at = timezone.now()
    step.save()
    return True
