"""Notifying another process that it has work, once the transaction commits.

A notification only saves time. If it is lost, the dispatcher's timer or the sweep finds the work.
"""

import logging
from collections.abc import Callable

from celery import current_app
from django.conf import settings
from django.db import transaction
from kombu.exceptions import OperationalError
from redis import RedisError

from scheduling.files.sizes import max_small_result_lines
from scheduling.fleet.broker import get_broker
from scheduling.models import Job
from scheduling.queues import Queue

logger = logging.getLogger(__name__)

SERVE_QUEUE_TASK = "scheduling.serve_queue"
SWEEP_TASK = "scheduling.sweep"


def wake_dispatcher() -> None:
    _after_commit(lambda: get_broker().wake())


def request_task_for(job: Job) -> None:
    """Request the job's next background task. A small queue passes on a job that proves large."""
    if job.validated_at:
        request_task(Queue.of(results=True, large=job.total_requests > max_small_result_lines()))
    elif job.input_file.size_bytes <= settings.LARGE_FILE_BYTES and not job.unpacks_large:
        request_task(Queue.SMALL_INPUTS)
    elif job.status == Job.Status.CANCELLING:  # The sweep ends it without queueing.
        _after_commit(lambda: current_app.send_task(SWEEP_TASK))
    else:
        request_task(Queue.LARGE_INPUTS)


def request_task(queue: Queue) -> None:
    send_task(SERVE_QUEUE_TASK, [queue.value], queue)


def send_task(name: str, args: list[object], queue: Queue) -> None:
    _after_commit(lambda: current_app.send_task(name, args=args, queue=queue.celery_name))


def _after_commit(send: Callable[[], object]) -> None:
    def send_or_skip() -> None:
        try:
            send()
        except (RedisError, OperationalError):
            logger.warning("Redis cannot be reached; the work will be picked up when it is back")

    transaction.on_commit(send_or_skip)
