"""Who a call counts against: a tenant, someone who has signed in, or else a network address."""

import ipaddress
import re
from dataclasses import dataclass

from django.conf import settings
from django.contrib.auth import SESSION_KEY
from django.http import HttpRequest

MAX_KEYLESS_OPEN_CALLS = 64
_SIGNED_IN_AS = (SESSION_KEY, "sign_in_identity", "sign_in_key")  # Keys of the session.
_IPV6_NETWORK_BYTES = 8  # One subscriber has a whole /64.

_PORT = re.compile(r"^([\d.]+):\d+$|^\[(.+)\](?::\d+)?$")  # Some proxies add the client's.


@dataclass(frozen=True, slots=True)
class Caller:
    id: str
    description: str  # The subject of a refusal's message.
    calls_per_minute: int
    max_open_calls: int


def tenant_caller(tenant_id: int) -> Caller:
    return _known_caller(str(tenant_id), "A tenant")


def browser_caller(request: HttpRequest) -> Caller:
    """The caller of a route that takes no API key."""
    if settings.SESSION_COOKIE_NAME in request.COOKIES:
        for kind in _SIGNED_IN_AS:
            if person := request.session.get(kind):
                return _known_caller(f"{kind}:{person}", "A person")
    return keyless_caller(request)


def keyless_caller(request: HttpRequest) -> Caller:
    return Caller(
        f"address:{_client_network(request)}",
        "An address without a valid API key",
        settings.MAX_KEYLESS_REQUESTS_PER_MINUTE,
        MAX_KEYLESS_OPEN_CALLS,
    )


def _known_caller(caller_id: str, description: str) -> Caller:
    return Caller(caller_id, description, settings.MAX_REQUESTS_PER_MINUTE, settings.MAX_OPEN_CALLS)


def _client_network(request: HttpRequest) -> str:
    """The nearest address that is not a trusted proxy's. A client can forge any further ones."""
    forwarded = request.headers.get("X-Forwarded-For", "").split(",")
    nearest_first = [request.META.get("REMOTE_ADDR", ""), *reversed(forwarded)]
    client = ""
    for hop, text in enumerate(nearest_first):
        try:
            address = ipaddress.ip_address(_PORT.sub(r"\1\2", text.strip()))
        except ValueError:
            if hop == 0:  # A Unix socket, which only a local proxy can reach.
                continue
            break
        address = getattr(address, "ipv4_mapped", None) or address
        client = address.packed[:_IPV6_NETWORK_BYTES].hex()
        is_proxy = any(address in network for network in settings.PROXY_NETWORKS)
        if not (is_proxy or (hop == 0 and settings.TRUSTS_ANY_PROXY)):
            break
    return client
