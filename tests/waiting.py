"""Polling that leaves the CPU to the servers that a test waits for."""

import time

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.25
_PAUSE_PER_CHECK = 9  # So checks take about a tenth of the time.


def wait_until(condition, seconds):
    """Return whether `condition` came true in time. A costly one is checked less often."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if condition():
            return True
        if began > deadline:
            return False
        pause = _PAUSE_PER_CHECK * (time.monotonic() - began)
        time.sleep(min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
