"""Each caller's rate limit: a fixed-window counter in Redis, shared by all web processes."""

import functools
import logging
import math
import time

import redis
from django.conf import settings
from redis.backoff import NoBackoff
from redis.retry import Retry
from rest_framework.exceptions import Throttled

logger = logging.getLogger(__name__)

PERIOD_SECONDS = 60
_TIMEOUT_SECONDS = 0.5
_COOLDOWN_SECONDS = 5  # After a failure, so that a hung Redis does not slow every call.


def limit_rate(caller_id: str, limit: int, *, description: str) -> None:
    calls, seconds_left = _counter(settings.REDIS_URL).count(caller_id)
    if calls > limit:
        message = f"{description} may make {limit:,} requests a minute: slow down."
        raise Throttled(max(1, math.ceil(seconds_left)), message, "rate_limit_exceeded")


class _Counter:
    def __init__(self, url: str) -> None:
        self._redis = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        self._skip_until = 0.0

    def count(self, caller_id: str) -> tuple[int, float]:
        """Count a call. Returns the period's calls and seconds left, or zeros without Redis."""
        if time.monotonic() < self._skip_until:
            return 0, 0
        key = f"inferenceflow:rate:{caller_id}"
        try:
            with self._redis.pipeline() as pipeline:
                pipeline.set(key, 0, ex=PERIOD_SECONDS, nx=True)
                pipeline.incr(key)
                pipeline.pttl(key)
                _, calls, milliseconds_left = pipeline.execute()
        except redis.RedisError:
            self._skip_until = time.monotonic() + _COOLDOWN_SECONDS
            logger.warning("Redis cannot be reached; request rates are not limited meanwhile")
            return 0, 0
        return calls, milliseconds_left / 1000


_counter = functools.cache(_Counter)
