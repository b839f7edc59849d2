"""Readiness checks for PostgreSQL and Redis."""

import functools

import redis
from django.conf import settings
from django.db import Error, connection
from django.db.migrations.executor import MigrationExecutor
from redis.backoff import NoBackoff
from redis.retry import Retry

OK = "ok"
_TIMEOUT_SECONDS = 2


class Readiness:
    """The checks behind `/readyz`. Their results are public, so they hold no address or error."""

    def __init__(self) -> None:
        self._was_migrated = False  # Cached: the check is slow, and once true it stays true.

    def check(self) -> dict[str, str]:
        is_up = redis_is_up(settings.REDIS_URL)
        return {"database": self._database(), "redis": OK if is_up else "unreachable"}

    def _database(self) -> str:
        try:
            with connection.cursor() as cursor:
                cursor.execute("SELECT 1")
            self._was_migrated = self._was_migrated or is_migrated()
        except Error:
            return "unreachable"
        return OK if self._was_migrated else "not migrated"


def is_migrated() -> bool:
    executor = MigrationExecutor(connection)
    return not executor.migration_plan(executor.loader.graph.leaf_nodes())


def redis_is_up(redis_url: str) -> bool:
    try:
        return bool(fail_fast_redis(redis_url).ping())
    except redis.RedisError:
        return False


@functools.cache
def fail_fast_redis(url: str) -> redis.Redis:
    return redis.Redis.from_url(
        url,
        socket_timeout=_TIMEOUT_SECONDS,
        socket_connect_timeout=_TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), 0),
    )
