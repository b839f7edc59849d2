"""The dispatcher's PostgreSQL session, which holds its advisory locks and planner settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.db import InterfaceError, connection

# Turned off to force index scans: statistics lag far behind a queue, and a plan made for an empty
# table would scan a million rows. JIT is off too, since a disabled scan's cost would trigger it.
_PLANNER_FLAGS = ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin")
# A dispatcher that froze, or whose machine vanished, would otherwise keep a model's lock for ever.
_TIMEOUTS = ("idle_session_timeout", "idle_in_transaction_session_timeout", "tcp_user_timeout")


@contextmanager
def one_session() -> Iterator[None]:
    """Configure the session, and fail queries if it breaks: Django would reconnect with no lock."""
    values = dict.fromkeys((*_PLANNER_FLAGS, "jit"), "off")
    values |= dict.fromkeys(_TIMEOUTS, str(round(settings.DISPATCHER_STALL_SECONDS * 1000)))
    with connection.cursor() as cursor:
        for name, value in values.items():
            cursor.execute("SELECT set_config(%s, %s, false)", [name, value])
    session = connection.connection

    def refuse_another(execute: Callable[..., Any], *query: Any) -> Any:
        if connection.connection is not session:
            raise InterfaceError("the connection was lost, and the model's lock with it")
        return execute(*query)

    try:
        with connection.execute_wrapper(refuse_another):
            yield
    finally:
        connection.close()
