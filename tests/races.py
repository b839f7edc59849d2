"""Races with a fixed order of events."""

import threading
from contextlib import contextmanager

from django.db import connection, transaction

from inferenceflow.stack.process import wait_until


@contextmanager
def overtaken_by(rival):
    """The block's transaction commits only once `rival` has finished, or waits for its locks."""

    def run():
        rival()
        connection.close()

    def has_got_as_far_as_it_can():
        with connection.cursor() as cursor:
            cursor.execute("SELECT FROM pg_locks WHERE NOT granted")
            return cursor.rowcount or not thread.is_alive()

    thread = threading.Thread(target=run)
    with transaction.atomic():
        yield
        thread.start()
        assert wait_until(has_got_as_far_as_it_can, 30)
    thread.join()
