"""Gives each replica of one command a worker name of its own, by a claim in Redis.

A claim only keeps replicas apart. If Redis loses it and two take one name, the control plane's
generations still fence the earlier one.
"""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import redis

from workers import messages
from workers.engines import SetupError, TemporaryError

CLAIM_SECONDS: Final = 10
WAIT_SECONDS: Final = 2 * CLAIM_SECONDS  # Long enough for a killed replica's claim to expire.


class Claim:
    """One of a host's worker names, held until it is released or its process dies."""

    def __init__(self, redis_url: str, host: str, replicas: int) -> None:
        self._redis = redis.Redis.from_url(redis_url, socket_connect_timeout=5, socket_timeout=5)
        self._host = host
        self._names = messages.replica_names(host, replicas)
        self._token = secrets.token_hex(16).encode()
        self._name: str | None = None
        self._released = threading.Event()

    def take(self, *, on_loss: Callable[[str], object]) -> str:
        """Claims the first free name, and returns it. A thread then renews the claim."""
        give_up_at = time.monotonic() + WAIT_SECONDS
        while True:
            try:
                self._name = name = self._first_free()
            except TemporaryError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(messages.HEARTBEAT_SECONDS)
            else:
                threading.Thread(target=self._renew, args=[name, on_loss], daemon=True).start()
                return name

    def release(self) -> None:
        """Frees the name at once. If Redis is down, the claim expires."""
        self._released.set()
        with suppress(redis.RedisError):
            if self._name and self._hold(self._name):
                self._redis.delete(messages.claim_key(self._name))

    def _first_free(self) -> str:
        try:
            name = next(filter(self._hold, self._names), None)
        except redis.exceptions.NoPermissionError as error:
            raise SetupError(
                f"This Redis URL does not allow {len(self._names)} replicas of {self._host}: keep "
                "the --name and --replicas that `add_host` printed, or add the host again."
            ) from error
        except redis.RedisError as error:
            raise TemporaryError(f"Cannot take a replica's name in Redis: {error}") from error
        if name is None:
            raise TemporaryError(
                f"All {len(self._names)} replicas of {self._host} are running: stop one, or add "
                "the host again with more --replicas."
            )
        return name

    def _hold(self, name: str) -> bool:
        """Takes or renews the claim, unless another process has it."""
        key = messages.claim_key(name)
        holder = self._redis.set(key, self._token, nx=True, get=True, ex=CLAIM_SECONDS)
        if holder == self._token:
            self._redis.expire(key, CLAIM_SECONDS)
        return holder in (None, self._token)

    def _renew(self, name: str, on_loss: Callable[[str], object]) -> None:
        while not self._released.wait(messages.HEARTBEAT_SECONDS):
            with suppress(redis.RedisError):  # The reporter logs outages.
                if not self._hold(name) and not self._released.is_set():
                    on_loss(f"Another replica took the name {name} while this one was cut off.")
                    return
