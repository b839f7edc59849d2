"""Ports on loopback."""

import random
import socket

LOOPBACK = "127.0.0.1"
# Below the range that the kernel gives to outgoing connections, one of which could otherwise
# take a server's port while that server restarts.
_CANDIDATES = range(20_000, 32_000)


def is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def free_port(preferred: int | None = None) -> int:
    port = preferred
    while port is None or not is_free(port):
        port = random.SystemRandom().choice(_CANDIDATES)
    return port
