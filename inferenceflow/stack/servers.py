"""A home's PostgreSQL and Redis, and the settings that point to them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import urlsplit

from inferenceflow.stack.addresses import Addresses
from inferenceflow.stack.home import Home, read_env, write_env
from inferenceflow.stack.locks import stack_is_running, try_lock
from inferenceflow.stack.postgres import Postgres, connect_error
from inferenceflow.stack.process import Process, stop_together, wait_until
from inferenceflow.stack.redis import Redis

DJANGO_KEY = "django-key"  # The names of secrets in the home.
SERVER_PASSWORDS = {"DATABASE_URL": "database-password", "REDIS_URL": "redis-password"}
_SWITCHES = ("SCHEDULER_V2_ENABLED", "ADAPTIVE_DISPATCH_ENABLED", "ESTIMATOR_CALIBRATED")
_START_SECONDS = 30


class Servers:
    """Runs each server that `configured` has no URL for. The caller must hold `servers_lock`."""

    def __init__(
        self,
        home: Home,
        configured: Mapping[str, str],
        *,
        durable: bool = True,
        addresses: Addresses | None = None,
        redis_port: int | None = None,
    ) -> None:
        self.home = home
        self.processes: list[Process] = []
        self.settings = {
            "SECRET_KEY": home.secret(DJANGO_KEY),
            "LOCAL_STACK": "true",
            "STORAGE_ROOT": str(home.path / "files"),
            **dict.fromkeys(_SWITCHES, "true"),
        }
        for name in (*self.settings, *SERVER_PASSWORDS, "WORKER_REDIS_URL", "HOST_REDIS_URL"):
            if configured.get(name):
                self.settings[name] = configured[name]
        if "DATABASE_URL" not in self.settings:
            self._add_postgres(durable=durable)
        if "REDIS_URL" not in self.settings:
            self._add_redis(addresses or Addresses(), redis_port)

    def start(self, wait: Callable[[Process], None] = Process.wait_ready) -> None:
        for process in self.processes:
            process.start()
        for process in self.processes:
            wait(process)
        write_env(self.home.stack_env, self.settings)

    def stop(self) -> None:
        stop_together(self.processes)

    def _add_postgres(self, *, durable: bool) -> None:
        port, password = self._address("DATABASE_URL")
        folder, logs = self.home.path / "postgres", self.home.logs
        postgres = Postgres(folder, logs=logs, port=port, password=password, durable=durable)
        self.processes.append(postgres)
        self.settings["DATABASE_URL"] = postgres.url

    def _add_redis(self, addresses: Addresses, port: int | None) -> None:
        last_port, password = self._address("REDIS_URL")
        redis = Redis(
            self.home.path,
            logs=self.home.logs,
            port=port or last_port,
            password=password,
            addresses=addresses.bound,
        )
        self.processes.append(redis)
        self.settings["REDIS_URL"] = redis.url
        if addresses.is_shared and "WORKER_REDIS_URL" not in self.settings:
            self.settings.setdefault("HOST_REDIS_URL", f"{addresses.url(redis.port, 'redis')}/0")

    def _address(self, setting: str) -> tuple[int | None, str]:
        """Return the last port and the password, so a worker started by hand can reconnect."""
        password = self.home.secret(SERVER_PASSWORDS[setting])
        last = read_env(self.home.stack_env).get(setting, "")
        return (urlsplit(last).port if password in last else None), password


@contextlib.contextmanager
def servers_of(home: Home) -> Iterator[None]:
    """Keep the home's servers up for a management command, starting them if no stack runs."""
    home.path.mkdir(parents=True, exist_ok=True, mode=0o700)
    with contextlib.ExitStack() as cleanup:
        while not stack_is_running(home):
            if held := try_lock(home.servers_lock):
                cleanup.enter_context(held)
                servers = Servers(home, _external_settings(home))
                cleanup.callback(servers.stop)
                servers.start()
                break
            wait_until(lambda: stack_is_running(home), 0.1)
        else:
            _wait_for_database(home)
        yield


@contextlib.contextmanager
def database_of(home: Home) -> Iterator[str | None]:
    """Keep the home's own database up and yield its URL, or None if the home has none."""
    last = read_env(home.stack_env)
    if "DATABASE_URL" not in last or "DATABASE_URL" in _external_settings(home):
        yield None
        return
    with servers_of(home):
        yield read_env(home.stack_env)["DATABASE_URL"]


def _external_settings(home: Home) -> dict[str, str]:
    """Return the stack's last settings, without the URLs of its own servers."""
    settings = read_env(home.stack_env)
    for name, secret in SERVER_PASSWORDS.items():
        if home.secret(secret) in settings.get(name, ""):
            del settings[name]
    return settings


def _wait_for_database(home: Home) -> None:
    """Wait for PostgreSQL, which the running stack may still be starting or restarting."""
    wait_until(lambda: not connect_error(read_env(home.stack_env)["DATABASE_URL"]), _START_SECONDS)
