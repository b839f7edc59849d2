"""Retries model hub calls, so that a short outage does not abort the stack's start."""

import time
from collections.abc import Callable
from typing import TypeVar

from scheduling.catalog.sources import HubUnavailableError

Result = TypeVar("Result")

RETRY_SECONDS = (2, 8)


def with_retries(fetch: Callable[[], Result], say: Callable[[str], None]) -> Result:
    for pause in RETRY_SECONDS:
        try:
            return fetch()
        except HubUnavailableError as error:
            say(f"{error} Trying again in {pause:g} s.")
            time.sleep(pause)
    return fetch()
