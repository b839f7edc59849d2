"""Advisory locks, and the one order in which locks are taken.

The order is: the pools, served model, then jobs by id, then wallets by id.
"""

import enum
import zlib
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from django.db import Error, connection, transaction

from scheduling.models import Job


class Lock(enum.IntEnum):
    MODEL = 1
    SUBMISSION = 2
    SMALL_INPUTS = 3
    LARGE_INPUTS = 4
    PERIODIC = 6
    SMALL_RESULTS = 7
    EXPERIMENT = 8
    LARGE_RESULTS = 9
    VALIDATION = 10
    SINGLE_REQUESTS = 15
    POOLS = 31


def lock(kind: Lock, key: int) -> None:
    """Wait for an advisory lock, and hold it until the transaction ends."""
    if not connection.in_atomic_block:
        raise RuntimeError("outside a transaction, this lock would be released at once")
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(%s, %s)", [kind.value, key])


@contextmanager
def try_lock(kind: Lock, key: int) -> Iterator[bool]:
    """Try to hold an advisory lock across transactions. Yields False if another process has it."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_try_advisory_lock(%s, %s)", [kind.value, key])
        (acquired,) = cursor.fetchone()
    try:
        yield acquired
    finally:
        if acquired:
            # A connection that broke has lost its locks already.
            with suppress(Error), connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_unlock(%s, %s)", [kind.value, key])


def try_task_lock(name: str) -> AbstractContextManager[bool]:
    """Try to lock a periodic task by name, so that two Celery beats never run it twice at once."""
    return try_lock(Lock.PERIODIC, zlib.crc32(name.encode()) >> 1)


def lock_job(job_id: int) -> Job:
    return Job.objects.select_for_update(no_key=True).get(pk=job_id)


def lock_jobs(job_ids: Collection[int]) -> list[Job]:
    return list(Job.objects.filter(pk__in=job_ids).select_for_update(no_key=True).order_by("pk"))


@transaction.atomic
def update_jobs(job_ids: Collection[int], **values: object) -> None:
    """Update several jobs. A bare UPDATE would lock them in any order, and so could deadlock."""
    jobs = Job.objects.filter(pk__in=job_ids)
    jobs.filter(pk__in=jobs.select_for_update(no_key=True).order_by("pk")).update(**values)


def lock_running_jobs(job_ids: Collection[int]) -> dict[int, Job]:
    """Lock and return the jobs still in progress. Leaving out stopped jobs is what fences them."""
    jobs = Job.objects.filter(pk__in=job_ids, status=Job.Status.IN_PROGRESS)
    return {job.pk: job for job in jobs.select_for_update(no_key=True).order_by("pk")}
