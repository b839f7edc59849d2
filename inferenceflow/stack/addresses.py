"""The addresses at which a stack listens, and those by which other machines reach it."""

import ipaddress
import socket
from dataclasses import dataclass
from typing import Self

import psutil

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.ports import LOOPBACK, is_free

_LOOPBACK_NAMES = ("localhost", LOOPBACK, "::1")
_EVERY_IPV4 = "0.0.0.0"


@dataclass(frozen=True, slots=True)
class Addresses:
    """Listening addresses. They always cover loopback, which the stack's own processes use."""

    bound: tuple[str, ...] = (LOOPBACK,)
    public: str = LOOPBACK  # What is printed, and given to GPU hosts.
    aliases: tuple[str, ...] = ()

    @classmethod
    def of(cls, listen: str | None) -> Self:
        if listen is None or listen in ("localhost", LOOPBACK):
            return cls()
        name = listen.strip("[]")
        address = _resolve(name)
        if ipaddress.ip_address(address).is_loopback and not _is_literal(name):
            raise StackError(
                f"On this machine, {name} leads to {address}, which no other can reach;"
                " give --listen an address, and put the name in ALLOWED_HOSTS."
            )
        if not ipaddress.ip_address(address).is_unspecified:
            return cls(tuple(dict.fromkeys((LOOPBACK, address))), name, (address,))
        if address != _EVERY_IPV4:
            raise StackError("To listen on IPv6, give one of this machine's addresses.")
        own = _own_addresses()
        public = next((a for a in own if not ipaddress.ip_address(a).is_loopback), LOOPBACK)
        return cls((address,), public, (*own, socket.gethostname()))

    @property
    def is_shared(self) -> bool:
        """Whether other machines can reach the stack."""
        return self.bound != (LOOPBACK,)

    @property
    def allowed_hosts(self) -> list[str]:
        names = (*_LOOPBACK_NAMES, self.public, *self.aliases)
        return list(dict.fromkeys(map(bracketed, names)))

    def url(self, port: int, scheme: str = "http") -> str:
        return f"{scheme}://{bracketed(self.public)}:{port}"

    def are_free(self, port: int) -> bool:
        return all(is_free(port, address) for address in self.bound)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_literal(name: str) -> bool:
    return ":" in name or name.replace(".", "").isdecimal()


def _resolve(name: str) -> str:
    try:
        found = sorted(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))  # IPv4 first.
    except (OSError, UnicodeError):
        found = []
    for *_, (address, *_) in found:
        if is_free(0, str(address)):
            return str(address)
    raise StackError(
        f"{name!r} is not an address of this machine; give --listen one of"
        f" {', '.join(_own_addresses())}, or {_EVERY_IPV4} for all, without a port."
    )


def _own_addresses() -> list[str]:
    nics = psutil.net_if_addrs().values()
    return [each.address for nic in nics for each in nic if each.family == socket.AF_INET]
