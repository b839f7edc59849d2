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
        """The file with the settings of the stack that last ran here."""
        return self.path / "stack.env"

    @property
    def client_env(self) -> Path:
        """The file with the API's address and a key, written once a worker is ready."""
        return self.path / "client.env"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def stack_lock(self) -> Path:
        """The lock held by the process that runs the whole stack."""
        return self.path / "stack.lock"

    @property
    def servers_lock(self) -> Path:
        """The lock held by whatever runs PostgreSQL and Redis: a stack or a management command."""
        return self.path / "servers.lock"

    @property
    def clients_lock(self) -> Path:
        """The lock shared by client commands that use a stack which they did not start."""
        return self.path / "guests.lock"

    @property
    def secrets(self) -> Path:
        return self.path / "secrets"

    def worker_redis_url(self) -> str | None:
        """Return the workers' Redis URL, from the environment or else the last stack's settings."""
        for settings in (os.environ, read_env(self.stack_env)):
            if url := settings.get("WORKER_REDIS_URL") or settings.get("REDIS_URL"):
                return url
        return None

    def secret_path(self, name: str) -> Path:
        return self.secrets / name

    def secret(self, name: str) -> str:
        """Return the named secret, generating and saving it on first use."""
        path = self.secret_path(name)
        if not path.exists():
            write_private(path, f"{secrets.token_hex(32)}\n")
        return path.read_text().strip()


def write_private(path: Path, text: str) -> None:
    """Write a file atomically, readable only by its owner."""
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
    """Parse a file of NAME=VALUE lines. A missing file counts as empty."""
    try:
        words = shlex.split(path.read_text(), comments=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return dict(word.split("=", 1) for word in words if "=" in word)


def _quote(value: str) -> str:
    """Quote a value so that both a shell and django-environ can read it."""
    return value if shlex.quote(value) == value else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
