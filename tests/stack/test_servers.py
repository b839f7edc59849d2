import signal
import subprocess
import sys

import psutil
import psycopg
import pytest
import redis

from inferenceflow.stack import conda, postgres
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.postgres import Postgres
from inferenceflow.stack.redis import Redis
from tests.stacks import survivors
from tests.waiting import wait_until


def query(url, statement):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_postgres_keeps_its_data_through_a_crash_in_a_long_private_path(tmp_path):
    private = tmp_path / "private"
    private.mkdir(mode=0o700)
    folder = private / ("a long name " * 15) / "postgres"

    with Postgres(folder, logs=tmp_path, durable=False) as server:
        query(server.url, "CREATE TABLE kept AS SELECT 7 AS number")
        with psycopg.connect(server.url, autocommit=True) as busy:
            busy.pgconn.send_query(b"DO $$ BEGIN LOOP END LOOP; END $$")
            server.kill()
            server.start()
            busy.close()
        server.wait_ready()

        assert query(server.url, "SELECT number FROM kept") == [(7,)]
        assert query(server.url, "SHOW listen_addresses") == [("127.0.0.1",)]
        with pytest.raises(psycopg.OperationalError, match="password"):
            query(server.url.replace(server.password, "wrong"), "SELECT 1")
    assert private.stat().st_mode & 0o777 == 0o700


def test_postgres_is_installed_where_the_machine_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(postgres, "_folders_on_this_machine", list)

    with Postgres(tmp_path / "postgres", logs=tmp_path, durable=False) as server:
        assert server.major == postgres.INSTALLED_MAJOR
        assert query(server.url, "SELECT 1") == [(1,)]


def test_data_of_another_major_version_asks_for_that_version(tmp_path, monkeypatch):
    async def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setenv("INFERENCEFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(conda, "_install", offline)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/PG_VERSION").write_text("99\n")

    with pytest.raises(StackError, match=r"no network.*install PostgreSQL 99, or set DATABASE_URL"):
        Postgres(tmp_path, logs=tmp_path).start()


def test_redis_is_installed_where_the_machine_has_none_and_needs_its_password(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "/nonexistent")

    with Redis(tmp_path, logs=tmp_path) as server:
        assert psutil.Process(server.pid).exe().startswith(str(conda.cache_path().resolve()))
        assert redis.Redis.from_url(server.url).ping()
        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", server.port, retry=None).ping()


def test_a_part_and_its_children_die_with_their_owner(tmp_path):
    script = """
import pathlib, sys, time
from inferenceflow.stack.process import Process
Process("nap", ["sh", "-c", "sleep 60 & sleep 60"], logs=pathlib.Path(sys.argv[1])).start()
time.sleep(60)
"""
    owner = psutil.Popen([sys.executable, "-c", script, tmp_path], stdin=subprocess.DEVNULL)
    assert wait_until(lambda: len(owner.children(recursive=True)) >= 4, 30)
    family = owner.children(recursive=True)

    owner.send_signal(signal.SIGKILL)
    owner.wait()

    assert wait_until(lambda: not survivors(family), 10)
