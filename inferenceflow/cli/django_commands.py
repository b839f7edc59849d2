"""Runs Django's management commands against the configured service or the local stack."""

import contextlib
import os

import django
from django.conf import settings
from django.core import management
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import SERVICE_SETTINGS

# Enough to load the code. No server is ever at these addresses.
PLACEHOLDERS = {
    "SECRET_KEY": "unused",
    "LOCAL_STACK": "true",
    "DATABASE_URL": "postgres:////nonexistent/inferenceflow",
    "REDIS_URL": "redis://127.0.0.1:0/0",
}
_NEED_NO_SETTINGS = {"alert_rules", "spectacular", "help", "--help", "-h"}
# These never touch the operator's service.
_SELF_CONTAINED = {"benchmark", "drill", "install_cpu_engine", "simulate"}
_SERVICE_OPTIONAL = {"compare_costs", "offers"}
_MAY_CREATE_HOME = {"restore"}
_INTERNAL = {"prepare_stack"}
_OUR_APPS = {"billing", "experiments", "inferenceflow", "providers", "scheduling"}


def execute(name: str, arguments: list[str]) -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")
    home = Home()
    with contextlib.ExitStack() as cleanup:
        if name in _NEED_NO_SETTINGS or {"--help", "-h"} & set(arguments):
            _use_placeholders()
        elif name in _SELF_CONTAINED:
            _isolate_from_service()
        elif not os.environ.get("DATABASE_URL"):
            if home.stack_env.is_file() or name in _MAY_CREATE_HOME:
                from inferenceflow.stack.servers import servers_of

                cleanup.enter_context(servers_of(home))
            elif name in _SERVICE_OPTIONAL:
                _use_placeholders()
        if not any(argument.startswith("--settings") for argument in arguments):
            require_settings(name)
        try:
            management.execute_from_command_line(["inferenceflow", name, *arguments])
        except OperationalError as error:
            cause = str(error).strip().partition("\n")[0]
            raise StackError(
                f"The database does not answer ({cause}); start it, or correct DATABASE_URL."
            ) from error


def summaries() -> dict[str, str]:
    """Return the first help sentence of each of the project's own commands, by name."""
    _use_placeholders()
    django.setup()
    return {
        name: management.load_command_class(app, name).help.split(". ")[0].rstrip(".") + "."
        for name, app in sorted(management.get_commands().items())
        if app in _OUR_APPS and name not in _INTERNAL
    }


def _use_placeholders() -> None:
    os.environ.update(PLACEHOLDERS, DJANGO_SETTINGS_MODULE="inferenceflow.settings")


def _isolate_from_service() -> None:
    """Load placeholder settings, and leave no real address for a child process to inherit."""
    for name in SERVICE_SETTINGS:
        os.environ.pop(name, None)
    os.environ["INFERENCEFLOW_HOME"] = os.devnull
    _use_placeholders()
    settings.INSTALLED_APPS  # noqa: B018 - reading one loads them all.
    for name in PLACEHOLDERS:
        del os.environ[name]


def require_settings(command: str | None = None) -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "inferenceflow.settings")
    home = Home()
    try:
        settings.INSTALLED_APPS  # noqa: B018 - reading one loads them all.
    except ImproperlyConfigured as error:
        if home.stack_env.is_file() or os.environ.get("DATABASE_URL"):
            raise StackError(f"The settings are not complete: {error}.") from error
        _use_placeholders()
        django.setup()
        if command and command not in management.get_commands():
            raise StackError(
                f"There is no command {command!r}; see `inferenceflow help`."
            ) from error
        raise StackError(
            f"No stack has run in {home.path}; run `inferenceflow up` first,"
            " or set DATABASE_URL, REDIS_URL and SECRET_KEY."
        ) from error
