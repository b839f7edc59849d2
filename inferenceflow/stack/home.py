"""Where a local stack keeps its data, and how the other commands find it."""

import os
import re
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

FLOWER_USER = "admin"


def home_path() -> Path:
    return Path(os.environ.get("INFERENCEFLOW_HOME") or "~/.inferenceflow").expanduser().absolute()


@dataclass(frozen=True)
class Home:
    path: Path = field(default_factory=home_path)

    @property
    def stack_env(self) -> Path:
        """The settings of the stack that last ran here."""
        return self.path / "stack.env"

    @property
    def client_env(self) -> Path:
        """The API's address and a key. Written once a worker is ready."""
        return self.path / "client.env"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def stack_lock(self) -> Path:
        """Held by the process that runs the whole stack."""
        return self.path / "stack.lock"

    @property
    def servers_lock(self) -> Path:
        """Held by the process that runs PostgreSQL and Redis: a stack, or a management command."""
        return self.path / "servers.lock"

    @property
    def clients_lock(self) -> Path:
        """Shared by the client commands that use a stack which they did not start."""
        return self.path / "guests.lock"

    @property
    def secrets(self) -> Path:
        return self.path / "secrets"

    def worker_redis_url(self) -> str | None:
        """The configured one, else that of the stack that last ran here."""
        for settings in (os.environ, read_env(self.stack_env)):
            if url := settings.get("WORKER_REDIS_URL") or settings.get("REDIS_URL"):
                return url
        return None

    def secret_path(self, name: str) -> Path:
        return self.secrets / name

    def secret(self, name: str) -> str:
        """Made when it is first asked for, and the same ever after."""
        path = self.secret_path(name)
        if not path.exists():
            write_private(path, f"{secrets.token_hex(32)}\n")
        return path.read_text().strip()


def write_private(path: Path, text: str) -> None:
    """Readers see the whole file or none of it, and other users see nothing."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    with open(temporary, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def write_env(path: Path, values: Mapping[str, str]) -> None:
    write_private(path, "".join(f"{name}={_quote(value)}\n" for name, value in values.items()))


def read_env(path: Path) -> dict[str, str]:
    """Empty if there is no such file."""
    try:
        words = shlex.split(path.read_text(), comments=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return dict(word.split("=", 1) for word in words if "=" in word)


def _quote(value: str) -> str:
    """The quoting that a shell and django-environ both read."""
    return value if shlex.quote(value) == value else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
