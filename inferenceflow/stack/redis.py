"""A Redis server without persistence: PostgreSQL is the only source of truth."""

import re
import secrets
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from inferenceflow.stack.conda import installed_programs
from inferenceflow.stack.home import write_private
from inferenceflow.stack.ports import LOOPBACK, free_port
from inferenceflow.stack.process import Process

OLDEST_MAJOR = 7  # For the access rules that confine a GPU host.
PACKAGE = "redis-server 8.*"


class Redis(Process):
    def __init__(
        self,
        folder: Path,
        *,
        logs: Path,
        port: int | None = None,
        password: str | None = None,
        addresses: Sequence[str] = (LOOPBACK,),
    ) -> None:
        super().__init__("redis", logs=logs)
        self.folder = folder
        self.addresses = addresses
        self.port = free_port(port)
        self.password = password or secrets.token_hex(24)

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{LOOPBACK}:{self.port}/0"

    def start(self) -> None:
        settings = {
            "bind": " ".join(self.addresses),
            "port": self.port,
            "requirepass": self.password,
            "save": '""',
            # A GPU host that floods it must not take PostgreSQL's memory too.
            "maxmemory": psutil.virtual_memory().total // 4,
        }
        # In a file, since anyone on the machine can read a command line.
        lines = (f"{name} {value}\n" for name, value in settings.items())
        write_private(self.folder / "redis.conf", "".join(lines))
        self._spawn([find_server(), "./redis.conf"], cwd=self.folder)

    def is_ready(self) -> bool:
        try:
            with socket.create_connection((LOOPBACK, self.port), timeout=1) as connection:
                connection.sendall(f"AUTH {self.password}\r\n".encode())
                return connection.recv(16).startswith(b"+OK")
        except OSError:
            return False


def find_server() -> Path:
    for name in ("redis-server", "valkey-server"):
        if (found := shutil.which(name)) and _major(found) >= OLDEST_MAJOR:
            return Path(found).absolute()
    advice = f"install Redis {OLDEST_MAJOR} or later, or set REDIS_URL"
    return installed_programs(PACKAGE, advice=advice) / "redis-server"


def _major(server: str) -> int:
    try:
        banner = subprocess.check_output([server, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(match[1]) if (match := re.search(r"v=(\d+)", banner)) else 0
