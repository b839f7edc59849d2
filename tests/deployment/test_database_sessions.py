from django.db import connection

TIMEOUT = "idle_in_transaction_session_timeout"


def shown(name, **options):
    session = connection.copy()
    session.settings_dict["OPTIONS"] |= options
    try:
        with session.cursor() as cursor:
            cursor.execute("SELECT setting, source FROM pg_settings WHERE name = %s", [name])
            return cursor.fetchone()
    finally:
        session.close()


def test_timeouts_are_set_without_the_start_up_parameter_that_pgbouncer_refuses(db):
    assert "options" not in connection.get_connection_params()
    assert shown(TIMEOUT) == ("120000", "session")
    assert shown("tcp_keepalives_idle") == ("30", "session")


def test_the_operators_own_options_win(db):
    assert shown(TIMEOUT, options=f"-c {TIMEOUT}=7s") == ("7000", "client")
