"""Configures the worker's logging from `LOG_FORMAT` and `LOG_LEVEL`."""

import logging
import os

from pythonjsonlogger.core import RESERVED_ATTRS
from pythonjsonlogger.json import JsonFormatter

from workers.engines import SetupError
from workers.messages import Address


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        ids = [f"{n}={getattr(record, n)}" for n in ("job", "lease") if hasattr(record, n)]
        return " ".join([super().formatMessage(record), *ids])


def configure(address: Address) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter(os.environ.get("LOG_FORMAT") or "text", address))
    logging.basicConfig(handlers=[handler])
    try:
        logging.getLogger("workers").setLevel((os.environ.get("LOG_LEVEL") or "INFO").upper())
    except ValueError:
        raise SetupError("LOG_LEVEL is DEBUG, INFO, WARNING or ERROR.") from None


def _formatter(name: str, address: Address) -> logging.Formatter:
    if name == "text":
        return _TextFormatter("%(asctime)s %(levelname)s %(name)s %(message)s")
    if name != "json":
        raise SetupError("LOG_FORMAT is text or json.")
    return JsonFormatter(
        ["levelname", "name", "message"],
        timestamp="time",
        rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
        static_fields={"worker": address.worker, "model": address.model},
        reserved_attrs=[*RESERVED_ATTRS, "data"],  # Celery's name for a task's arguments.
    )
