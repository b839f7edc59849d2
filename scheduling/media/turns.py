"""Limits how many of a web process's threads one tenant may keep decoding images."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from billing.errors import BusyError

MAX_TURNS = 4  # Half of the threads that run views.
# A call that waits for a turn holds a thread too, so it waits only while turns are starting.
_STALLED_SECONDS = 2

_changed = threading.Condition()
_started_at = defaultdict[int, list[float]](list)  # Of each tenant's turns.


@contextmanager
def decoding_turn(tenant_id: int) -> Iterator[None]:
    """Wait for one of the tenant's turns. Raises BusyError if slow files have them all."""
    with _changed:
        turns = _started_at[tenant_id]
        while len(turns) >= MAX_TURNS:
            if (seconds := turns[-1] + _STALLED_SECONDS - time.monotonic()) <= 0:
                raise BusyError(
                    "This tenant's earlier images or PDFs are still being decoded: try again "
                    "shortly, or send them in a batch."
                )
            _changed.wait(seconds)
        turns.append(started_at := time.monotonic())
    try:
        yield
    finally:
        with _changed:
            turns.remove(started_at)
            _changed.notify_all()
