"""Real servers for the tests, each started only when a test first needs it."""

import contextlib
import gc
import os
import socket
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import environ
import hypothesis
import pytest
import uvicorn
from django.db import connection
from django.db.backends.postgresql.operations import DatabaseOperations

from inferenceflow.stack.postgres import Postgres
from inferenceflow.stack.redis import Redis
from tests.stacks import CommandLine, simulated_stack

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    stateful_step_count=30,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")

# A test that uses one of these starts whole programs, so its file takes long.
_COSTLY_FIXTURES = {"cli", "containers", "running", "site", "stack", "start_stack", "terminal"}
_COSTLY_FIXTURES |= {"upgraded", "wheel"}


def pytest_configure():
    """Cache bytecode even where the environment forbids it, as many container images do.

    The tests start hundreds of Python processes. Each would compile this project, and torch, anew.
    """
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    gc.set_threshold(20_000)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the longest files first, so that parallel processes finish together."""
    ranks = {}
    for item in items:
        is_costly = not _COSTLY_FIXTURES.isdisjoint(item.fixturenames)
        rank = (not item.get_closest_marker("vllm"), not is_costly)
        ranks[item.path] = min(rank, ranks.get(item.path, rank))
    items.sort(key=lambda item: (ranks[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk every module that the tests import.


@pytest.fixture(scope="session")
def redis_url():
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder), logs=Path(folder)) as redis:
        yield redis.url


@pytest.fixture(scope="session")
def database_url():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Postgres(folder / "postgres", logs=folder, durable=False) as postgres:
            yield postgres.url


@pytest.fixture(scope="session")
def django_db_modify_db_settings(database_url):
    """pytest-django's hook, which runs just before it makes the test database."""
    connection.settings_dict.update(environ.Env.db_url_config(database_url))
    with mock.patch.object(DatabaseOperations, "sql_flush", _delete_despite_triggers):
        yield


@pytest.fixture(scope="session")
def django_db_keepdb():
    """The server is thrown away whole, so a connection that a thread left open harms nothing."""
    return True


def _delete_despite_triggers(operations, style, tables, **_):
    """The ledger refuses DELETE and TRUNCATE, but a replica's session fires no triggers."""
    deletes = [f"DELETE FROM {operations.quote_name(table)}" for table in tables]
    return ["SET LOCAL session_replication_role = replica", *deletes]


@pytest.fixture(scope="session")
def web_url():
    """The ASGI application, served inside this process so that a test's settings apply to it."""
    from inferenceflow.asgi import application

    server = uvicorn.Server(
        uvicorn.Config(application, log_config=None, lifespan="off", proxy_headers=False)
    )
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = server.force_exit = True
        thread.join()


@pytest.fixture(autouse=True)
def _storage_of_its_own(settings, tmp_path):
    settings.MEDIA_ROOT = str(tmp_path / "storage")


@pytest.fixture
def start_stack(tmp_path):
    """Starts a whole stack on the simulated engine, with the given fields of `StackOptions`."""
    with contextlib.ExitStack() as cleanup:

        def start(home=tmp_path / "home", **options):
            stack = cleanup.enter_context(simulated_stack(home, **options))
            stack.wait_for_all_workers()
            return stack

        yield start


@pytest.fixture
def cli(tmp_path):
    """The `inferenceflow` command, with the same home as `start_stack`."""
    with contextlib.closing(CommandLine(tmp_path / "home", cwd=tmp_path)) as command_line:
        yield command_line
