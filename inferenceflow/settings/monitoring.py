"""Logs and metrics."""

from inferenceflow.settings.environment import env

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "plain": {
            "class": "inferenceflow.logs.DiscreetFormatter",
            "format": "%(asctime)s %(levelname)s %(name)s %(message)s",
        }
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        package: {"level": env.str("LOG_LEVEL", default="INFO")}
        for package in ("billing", "experiments", "inferenceflow", "providers", "scheduling")
    },
}
