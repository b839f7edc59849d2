"""Races with a fixed order of events."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from django.db import connection, transaction

from tests.waiting import wait_until


@contextmanager
def overtaken_by(rival):
    """Run `rival` in a thread after the block, but before the block's transaction commits.

    The commit waits until `rival` has finished or waits for a lock. What `rival` raises is raised.
    """

    def run():
        with closing(connection):
            rival()

    def has_finished_or_is_blocked():
        with connection.cursor() as cursor:
            cursor.execute("SELECT FROM pg_locks WHERE NOT granted")
            return cursor.rowcount or outcome.done()

    with ThreadPoolExecutor(1) as pool, transaction.atomic():
        yield
        outcome = pool.submit(run)
        assert wait_until(has_finished_or_is_blocked, 30)
    outcome.result()
