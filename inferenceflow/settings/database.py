"""The settings of every PostgreSQL session.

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
# PostgreSQL's default, pglz, takes a millisecond for each vector of 1,024 numbers.
_USE_LZ4 = """
    SELECT set_config(name, 'lz4', false) FROM pg_settings
    WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY(enumvals)
"""


def configure_session(connection: BaseDatabaseWrapper, **_: Any) -> None:
    """Enable LZ4 compression, and set each timeout that DATABASE_URL's `options` do not."""
    given = connection.settings_dict["OPTIONS"].get("options", "")
    statements = [f"SET {name} = '{to}'" for name, to in _TIMEOUTS.items() if name not in given]
    connection.connection.execute("; ".join([*statements, _USE_LZ4]))
