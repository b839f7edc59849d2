"""Checks of the database and Redis URLs. Their messages never include a password."""

import os
from collections.abc import Iterator

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from inferenceflow.cli.doctor.checks import Check, Status
from inferenceflow.stack import postgres
from inferenceflow.stack import redis as local_redis
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.fitting import Registration, connect, registrations
from inferenceflow.stack.home import Home
from inferenceflow.stack.servers import database_of

_TIMEOUT_SECONDS = 3


def check_database() -> tuple[Check, dict[str, Registration]]:
    """Check the database that `up` would use, and return its registered models too."""
    url, home = os.environ.get("DATABASE_URL"), Home()
    try:
        if url:
            return _read(url, "in DATABASE_URL")
        with database_of(home) as own_url:
            if own_url:
                return _read(own_url, f"in {home.path}")
    except StackError as error:
        return Check(Status.FAILED, "Database", str(error)), {}
    return Check(Status.OK, "Database", "DATABASE_URL is not set: `up` starts PostgreSQL."), {}


def _read(url: str, where: str) -> tuple[Check, dict[str, Registration]]:
    with connect(url) as database:
        major = database.info.server_version // 10_000
        check = _versioned("Database", f"PostgreSQL {major}, {where}", major, postgres.OLDEST_MAJOR)
        return check, registrations(database)


def check_redis() -> Iterator[Check]:
    if not os.environ.get("REDIS_URL"):
        yield Check(Status.OK, "Redis", "REDIS_URL is not set: `up` starts Redis.")
    for setting in ("REDIS_URL", "WORKER_REDIS_URL"):
        if url := os.environ.get(setting):
            yield _redis(setting, url)


def _redis(setting: str, url: str) -> Check:
    limits = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
    try:
        with redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **limits) as server:
            server.ping()
            version = _redis_version(server)
            is_unverified = server.get_connection_kwargs().get("ssl_cert_reqs") == "none"
    except (ValueError, TypeError):
        forms = "redis://HOST:PORT, rediss://HOST:PORT or unix://PATH"
        return Check(Status.FAILED, "Redis", f"{setting} is not valid: write {forms}.")
    except redis.RedisError as error:
        cause = str(error).rstrip(".")
        advice = "start it, or correct the URL"
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            advice = "use its certificate's name, and for a private CA add ?ssl_ca_certs=FILE"
        text = f"The Redis in {setting} does not answer ({cause}): {advice}."
        return Check(Status.FAILED, "Redis", text)
    if not version:
        return Check(Status.OK, "Redis", f"The Redis in {setting} answers.")
    major = int(version.partition(".")[0])
    check = _versioned("Redis", f"Redis {version}, in {setting}", major, local_redis.OLDEST_MAJOR)
    if is_unverified and check.status is Status.OK:
        return Check(Status.WARNING, "Redis", f"{check.text}: its certificate is not verified.")
    return check


def _redis_version(server: redis.Redis) -> str | None:
    """Return Redis's version, or None if this user may not run INFO, as on a GPU host."""
    try:
        return str(server.info("server")["redis_version"])
    except redis.ResponseError:
        return None


def _versioned(subject: str, text: str, major: int, oldest: int) -> Check:
    if major < oldest:
        return Check(Status.FAILED, subject, f"{text}: upgrade it to {oldest} or later.")
    return Check(Status.OK, subject, text)
