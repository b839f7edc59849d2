"""The timeouts of every PostgreSQL session.

They are set by a query after connecting, since PgBouncer refuses them as start-up parameters.
"""

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

# A process that froze, or whose machine vanished, must not keep its locks for hours.
_TIMEOUTS = {
    "idle_in_transaction_session_timeout": "120s",
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}


def set_timeouts(connection: BaseDatabaseWrapper, **_: Any) -> None:
    """Sets each timeout that the `options` in DATABASE_URL do not."""
    given = connection.settings_dict["OPTIONS"].get("options", "")
    statements = [f"SET {name} = '{to}'" for name, to in _TIMEOUTS.items() if name not in given]
    connection.connection.execute("; ".join(statements))
