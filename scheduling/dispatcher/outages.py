"""Distinguishing an outage of PostgreSQL or Redis from the failure of one statement or message.

Both raise the same exceptions, but waiting helps only with an outage.
"""

from django.db import Error, InterfaceError, InternalError, OperationalError, connection

from scheduling.fleet.broker import REDIS_ERRORS, WorkerBroker

# psycopg counts a transaction that timed out, and a standby's refusal to write, as internal errors.
SERVER_ERRORS = (*REDIS_ERRORS, OperationalError, InterfaceError, InternalError)


def is_outage(error: Exception, broker: WorkerBroker) -> bool:
    return isinstance(error, SERVER_ERRORS) and not (_database_is_up() and broker.is_up())


def _database_is_up() -> bool:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SHOW transaction_read_only")
            return bool(cursor.fetchone() == ("off",))
    except Error:
        return False
