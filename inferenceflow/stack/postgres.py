"""A PostgreSQL server on loopback."""

import contextlib
import os
import pwd
import re
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import psycopg

from inferenceflow.stack.conda import installed_programs
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.home import write_private
from inferenceflow.stack.ports import LOOPBACK, free_port
from inferenceflow.stack.process import Process, wait_until

OLDEST_MAJOR = 14  # Django's own limit.
INSTALLED_MAJOR = 18
NAME = "inferenceflow"  # Names both the role and the database.


class Postgres(Process):
    stop_signal = signal.SIGINT  # Does not wait for clients.
    abort_signal = signal.SIGQUIT  # Unlike SIGKILL, ends the backends and frees shared memory.

    def __init__(
        self,
        folder: Path,
        *,
        logs: Path,
        port: int | None = None,
        password: str | None = None,
        durable: bool = True,
    ) -> None:
        # A bare environment: PGDATA or a locale that is not installed would break the server.
        super().__init__("postgres", logs=logs, env={"LC_ALL": "C"}, stop_seconds=30)
        self.folder = folder
        self.data = folder / "data"
        self.port = free_port(port)
        self.password = password or secrets.token_hex(24)
        self.durable = durable

    @property
    def url(self) -> str:
        return f"postgres://{NAME}:{self.password}@{LOOPBACK}:{self.port}/{NAME}"

    @property
    def major(self) -> int | None:
        """The major version that wrote the data, which no other version can read."""
        recorded = self.data / "PG_VERSION"
        return int(recorded.read_text()) if recorded.exists() else None

    def start(self) -> None:
        programs = find_programs(self.major)
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if self.major is None:
            self._create_cluster(programs)
        self._end_leftovers()
        settings = [f"--{name}={value}" for name, value in self._settings().items()]
        with self._reachable_folder() as (folder, options):
            self._spawn([programs / "postgres", "-D", f"{folder}/data", *settings], **options)

    def is_ready(self) -> bool:
        cause = connect_error(self.url)
        if cause and "password authentication failed" in cause:
            raise StackError(
                f"The database in {self.folder} refuses the saved password;"
                " put back the secrets folder that was beside it."
            )
        return cause is None

    def _settings(self) -> dict[str, object]:
        return {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",  # A home's path may be too long for a socket.
            "max_connections": 200,
            "jit": "off",  # Compiling takes longer than any of our queries.
            "log_min_error_statement": "panic",  # Statements hold customers' text.
            "log_error_verbosity": "terse",  # And so do an error's details.
            "fsync": "on" if self.durable else "off",
        }

    def _create_cluster(self, programs: Path) -> None:
        """Run initdb in a new folder, then rename it, so an interruption leaves no half cluster."""
        shutil.rmtree(self.folder / "new", ignore_errors=True)
        write_private(self.folder / "password", self.password)
        with self._reachable_folder() as (folder, options):
            initdb = [f"--username={NAME}", f"--pwfile={folder}/password", "--auth=scram-sha-256"]
            initdb += ["--encoding=UTF8", "--locale=C", *([] if self.durable else ["--no-sync"])]
            self._run([programs / "initdb", "-D", f"{folder}/new", *initdb], "", options)
            single = ["--single", "-D", f"{folder}/new", f"--fsync={self._settings()['fsync']}"]
            self._run(
                [programs / "postgres", *single, "postgres"], f"CREATE DATABASE {NAME}", options
            )
        (self.folder / "password").unlink()
        (self.folder / "new").rename(self.data)

    def _run(self, command: list[str | Path], text: str, options: dict[str, Any]) -> None:
        done = subprocess.run(
            command, input=text, env=self.env, capture_output=True, text=True, **options
        )
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise StackError(
                f"PostgreSQL could not make its database in {self.folder} ({cause});"
                " choose another INFERENCEFLOW_HOME, or set DATABASE_URL."
            )

    @contextlib.contextmanager
    def _reachable_folder(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield a path to the folder that the server's user can open, and `subprocess` options."""
        account = _account()
        if not account:
            yield str(self.folder), {}
            return
        _chown_tree(self.folder, account["user"], account["group"])
        # The server's user may not pass through the folders above, such as /root. A path that
        # starts at an open descriptor skips them, and their permissions stay as they are.
        descriptor = os.open(self.folder, os.O_RDONLY)
        path = f"/proc/self/fd/{descriptor}" if Path("/proc/self/fd").exists() else str(self.folder)
        try:
            yield path, {**account, "pass_fds": [descriptor]}
        finally:
            os.close(descriptor)

    def _end_leftovers(self) -> None:
        """Clear a crash's lingering backends and stale lock file, which would block a restart."""
        lock_file = self.data / "postmaster.pid"
        if not lock_file.exists():
            return
        for process in self._processes_on_data():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(self.abort_signal)
        if wait_until(lambda: not self._processes_on_data(), self.stop_seconds):
            lock_file.unlink(missing_ok=True)

    def _processes_on_data(self) -> list[psutil.Process]:
        ours = {"name": "postgres", "cwd": str(self.data.resolve())}
        return [process for process in psutil.process_iter(list(ours)) if process.info == ours]


def connect_error(url: str) -> str | None:
    """Try to connect to `url`, and return the error's text, or None on success."""
    try:
        psycopg.connect(url, connect_timeout=2).close()
    except psycopg.Error as error:
        return str(error)
    return None


def find_programs(major: int | None = None) -> Path:
    """Return the server's `bin` folder, for the given major version or any supported one."""
    for folder in _folders_on_this_machine():
        found = major_of(folder / "postgres")
        if found == major or (major is None and found >= OLDEST_MAJOR):
            return folder
    major = major or INSTALLED_MAJOR
    advice = f"install PostgreSQL {major}, or set DATABASE_URL"
    return installed_programs(f"postgresql {major}.*", advice=advice)


def _folders_on_this_machine() -> Iterator[Path]:
    if on_path := shutil.which("initdb"):
        yield Path(on_path).resolve().parent
    for pattern in ("lib/postgresql/*/bin", "pgsql-*/bin"):  # Debian's place, and Red Hat's.
        yield from sorted(Path("/usr").glob(pattern), reverse=True)


def major_of(program: Path) -> int:
    """Return the program's major version, or 0 if the server's user cannot run it."""
    try:
        banner = subprocess.check_output([program, "-V"], text=True, **_account())
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(match[1]) if (match := re.search(r"\) (\d+)", banner)) else 0


def _account() -> dict[str, Any]:
    """Return `subprocess` options that drop root, since PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    for name in ("postgres", "nobody"):
        with contextlib.suppress(KeyError):
            user = pwd.getpwnam(name)
            return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": "/"}
    raise StackError("PostgreSQL will not run as root; add a user named postgres.")


def _chown_tree(folder: Path, user: int, group: int) -> None:
    for entry in [folder, *folder.iterdir()]:
        if entry.lstat().st_uid != user:
            for path in [*entry.rglob("*"), entry]:
                os.lchown(path, user, group)
