"""Log formatters and a Celery task class that redact exception messages.

A message may hold anything that its code handled: PostgreSQL quotes rows, and parsers quote their
input. Only exception types that are known to hold no customer's text keep their messages.
"""

import logging
import traceback
from typing import TYPE_CHECKING, Any

import celery
import psycopg
import redis
from celery.exceptions import TaskPredicate
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from pythonjsonlogger.json import JsonFormatter

if TYPE_CHECKING:
    Task = celery.Task[Any, Any]
else:  # Only the stubs make it generic.
    Task = celery.Task

logger = logging.getLogger(__name__)

IDS = ("job", "lease", "worker", "model")  # The keys of `extra` that are logged.


class TaskFailedError(Exception):
    """Replaces a task's own exception, whose message Celery would put in events and logs."""


_SAFE_TO_QUOTE = (
    ImportError,
    ImproperlyConfigured,
    NameError,
    TaskFailedError,
    psycopg.OperationalError,
    redis.ConnectionError,
    redis.TimeoutError,
)


def describe(error: BaseException) -> str:
    kind = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    if settings.LOG_ERROR_MESSAGES:
        return f"{kind}: {error}"
    if isinstance(error, _SAFE_TO_QUOTE):
        return kind + ": " + str(error).partition("\n")[0]
    if isinstance(error, OSError) and error.strerror:
        return f"{kind}: {error.strerror}"
    if isinstance(error, psycopg.Error):
        names = (error.diag.table_name, error.diag.column_name, error.diag.constraint_name)
        return " ".join([kind, *filter(None, names)])
    return kind


class RedactingFormatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:  # noqa: N802
        chain: list[BaseException] = []
        error = ei[1]
        while error is not None and error not in chain:
            chain.append(error)
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return "\n\nThat led to:\n\n".join(map(_trace, reversed(chain)))

    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # Another handler's formatter may have left its own text here.
        return super().format(record)


class TextLines(RedactingFormatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        ids = (f"{name}={getattr(record, name)}" for name in IDS if hasattr(record, name))
        return " ".join([super().formatMessage(record), *ids])


class JsonLines(RedactingFormatter, JsonFormatter):
    def __init__(self) -> None:
        JsonFormatter.__init__(
            self,
            ["levelname", "name", "message"],
            timestamp="time",
            rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
        )

    def process_log_record(self, log_data: dict[str, Any]) -> dict[str, Any]:
        """Keep only known fields: Celery attaches task arguments, and Django the request."""
        kept = ("time", "level", "logger", "message", *IDS, "traceback")
        return {name: log_data[name] for name in kept if log_data.get(name) is not None}


def _trace(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{describe(error)}"


class RedactingTask(Task):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.run(*args, **kwargs)
        except Exception as error:
            if self.request.called_directly or isinstance(error, TaskPredicate):
                raise
            logger.exception("%s failed", self.name)
            failure = TaskFailedError(describe(error))
        raise failure  # Outside `except`, so that it is not chained to the original.
