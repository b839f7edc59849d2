"""Logs, metrics and Flower."""

from django.core.exceptions import ImproperlyConfigured

from inferenceflow.settings.environment import env

_FORMATTERS = {
    "text": "inferenceflow.monitoring.logs.TextLines",
    "json": "inferenceflow.monitoring.logs.JsonLines",
}
_PACKAGES = ("billing", "experiments", "inferenceflow", "providers", "scheduling")

# Read raw: django-environ takes a value that starts with $ for the name of another variable.
METRICS_TOKEN = env.ENVIRON.get("METRICS_TOKEN", "").strip()
FLOWER_URL = env.str("FLOWER_URL", default="")  # For the admin to link to.

LOG_FORMAT = env.str("LOG_FORMAT", default="") or "text"
if LOG_FORMAT not in _FORMATTERS:
    raise ImproperlyConfigured("LOG_FORMAT is text or json")
LOG_LEVEL = env.str("LOG_LEVEL", default="").upper() or "INFO"
if LOG_LEVEL not in ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"):
    raise ImproperlyConfigured("LOG_LEVEL is DEBUG, INFO, WARNING or ERROR")

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"lines": {"()": _FORMATTERS[LOG_FORMAT]}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "lines"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        **{package: {"level": LOG_LEVEL} for package in _PACKAGES},
        "gunicorn.error": {"handlers": [], "propagate": True},  # Use our format, not gunicorn's.
    },
}
