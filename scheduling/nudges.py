"""Tell another process that it has work, once the transaction commits.

A nudge only saves time. If it is lost, the dispatcher's timer or the sweep finds the work.
"""

import logging
from collections.abc import Callable

from celery import current_app
from django.conf import settings
from django.db import transaction
from kombu.exceptions import OperationalError
from redis import RedisError

from scheduling.fleet.link import get_link
from scheduling.models import Job

logger = logging.getLogger(__name__)

CHORES_TASK = "scheduling.do_chore"


def wake_dispatcher() -> None:
    _after_commit(lambda: get_link().wake())


def request_chore_for(job: Job) -> None:
    request_chore(job.tenant_id, large=job.input_file.size_bytes > settings.LARGE_FILE_BYTES)


def request_chore(tenant_id: int, *, large: bool) -> None:
    _after_commit(lambda: current_app.send_task(CHORES_TASK, args=[tenant_id, large]))


def _after_commit(send: Callable[[], object]) -> None:
    def send_or_skip() -> None:
        try:
            send()
        except (RedisError, OperationalError):
            logger.warning("Redis cannot be reached; the work will be picked up when it is back")

    transaction.on_commit(send_or_skip)
