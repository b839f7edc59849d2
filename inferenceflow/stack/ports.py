"""Finds and reserves free ports."""

import atexit
import random
import socket
import sys

LOOPBACK = "127.0.0.1"
API_PORT = 8000
FLOWER_PORT = 5555
# Below the range that the kernel gives to outgoing connections, one of which could otherwise
# take a server's port while that server restarts.
_CANDIDATES = range(20_000, 32_000)


def is_free(port: int, address: str = LOOPBACK) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        socket.create_server((address, port), family=family).close()
    except OSError:
        return False
    return True


def free_port(preferred: int | None = None) -> int:
    if preferred is not None and is_free(preferred):
        return preferred
    while True:
        port = random.SystemRandom().choice(_CANDIDATES)
        if is_free(port) and _reserve(port):
            return port


def usual_or_free_port(usual: int) -> int:
    """Reserve the usual port, or any free one if it is taken or another stack reserved it."""
    return usual if is_free(usual) and _reserve(usual) else free_port()


def _reserve(port: int) -> bool:
    """Reserve a port against our other processes, since its server binds it only seconds later."""
    if sys.platform != "linux":
        return True
    reservation = socket.socket(socket.AF_UNIX)
    try:
        reservation.bind(f"\0inferenceflow-port-{port}")  # Abstract: freed when we exit.
    except OSError:
        reservation.close()
        return False
    atexit.register(reservation.close)
    return True
