"""The count of HTTP 500 responses, kept in Redis so that all web processes share it."""

from contextlib import suppress
from typing import cast

from django.conf import settings
from redis import RedisError

from inferenceflow.monitoring.health import fail_fast_redis

_KEY = "inferenceflow:server-errors"


def count_server_error() -> None:
    with suppress(RedisError):
        fail_fast_redis(settings.REDIS_URL).incr(_KEY)


def server_errors() -> int | None:
    try:
        return int(cast(bytes | None, fail_fast_redis(settings.REDIS_URL).get(_KEY)) or 0)
    except RedisError:
        return None
