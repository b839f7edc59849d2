"""The limit on each caller's open calls. It is for one process, whose memory it protects."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rest_framework.exceptions import Throttled

from inferenceflow.web.callers import Caller

_RETRY_SECONDS = 1


class OpenCalls:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def count(self, caller: Caller) -> Iterator[None]:
        """Count a call for as long as the block lasts. Raises Throttled beyond the limit."""
        with self._lock:
            if self._counts[caller.id] >= caller.max_open_calls:
                message = (
                    f"{caller.description} may have {caller.max_open_calls:,} calls open at once: "
                    "wait for some to end."
                )
                raise Throttled(_RETRY_SECONDS, message, "too_many_open_calls")
            self._counts[caller.id] += 1
        try:
            yield
        finally:
            with self._lock:
                self._counts[caller.id] -= 1
                if not self._counts[caller.id]:
                    del self._counts[caller.id]
