"""The count of HTTP 500 responses, kept in Redis so that all web processes share it."""

from contextlib import suppress
from typing import cast

from django.conf import settings
from redis import RedisError

from inferenceflow.monitoring.health import fail_fast_redis

_KEY = "inferenceflow:server-errors"
_RECENT_KEY = f"{_KEY}:recent"


def count_server_error() -> None:
    with suppress(RedisError):
        redis = fail_fast_redis(settings.REDIS_URL)
        redis.incr(_KEY)
        redis.set(_RECENT_KEY, 1, ex=60)


def has_recent_server_error() -> bool:
    """Whether one was counted in the last minute."""
    try:
        return bool(fail_fast_redis(settings.REDIS_URL).exists(_RECENT_KEY))
    except RedisError:
        return False


def server_errors() -> int | None:
    try:
        return int(cast(bytes | None, fail_fast_redis(settings.REDIS_URL).get(_KEY)) or 0)
    except RedisError:
        return None
