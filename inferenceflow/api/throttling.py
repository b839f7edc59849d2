"""The request rate of each tenant, counted in Redis so that all web processes agree."""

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
_REST_SECONDS = 5  # After a failure, so that a hung Redis does not slow every call.


def limit_rate(tenant_id: int) -> None:
    limit = settings.MAX_REQUESTS_PER_MINUTE
    calls, seconds_left = _counter(settings.REDIS_URL).count(tenant_id)
    if calls > limit:
        message = f"A tenant may make {limit:,} requests a minute: slow down."
        raise Throttled(max(1, math.ceil(seconds_left)), message, "rate_limit_exceeded")


class _Counter:
    def __init__(self, url: str) -> None:
        self._redis = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        self._rests_until = 0.0

    def count(self, tenant_id: int) -> tuple[int, float]:
        """The calls in the tenant's window, and its seconds left. Without Redis, no calls."""
        if time.monotonic() < self._rests_until:
            return 0, 0
        key = f"inferenceflow:rate:{tenant_id}"
        try:
            with self._redis.pipeline() as steps:
                steps.set(key, 0, ex=PERIOD_SECONDS, nx=True)
                steps.incr(key)
                steps.pttl(key)
                _, calls, milliseconds_left = steps.execute()
        except redis.RedisError:
            self._rests_until = time.monotonic() + _REST_SECONDS
            logger.warning("Redis cannot be reached; request rates are not limited meanwhile")
            return 0, 0
        return calls, milliseconds_left / 1000


_counter = functools.cache(_Counter)
