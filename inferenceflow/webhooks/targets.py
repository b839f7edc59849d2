"""SSRF protection: a customer's webhook URL must not reach the operator's own network."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx
from django.conf import settings

from billing.errors import DomainError

_HOST = re.compile(rb"[\w.:-]+")
_NAT64 = ip_network("64:ff9b::/96")
# Not public, though some or all Python releases call them so. The last is Azure's host agent.
_ALSO_INTERNAL = [
    ip_network(text) for text in ("192.0.0.0/24", "fec0::/10", "2002::/16", "168.63.129.16/32")
]


class ForbiddenTargetError(DomainError):
    code = "webhook_url_not_allowed"


def parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode().encode("idna")  # The resolver's own test of a name.
        valid = url.scheme in ("http", "https") and _HOST.fullmatch(host) and not url.userinfo
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    if not valid or not (url.port is None or 0 < url.port < 2**16):
        message = "The url must look like https://example.com/path, with no user or password."
        raise DomainError(message, param="url")
    return url


def permitted_addresses(url: httpx.URL) -> list[str]:
    """Resolve the URL's host to its permitted addresses. Raises OSError if it does not resolve.

    Connect to these and never to the name, whose next lookup may differ (DNS rebinding).
    """
    found = socket.getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
    addresses = dict.fromkeys(str(entry[4][0]) for entry in found)
    if permitted := [address for address in addresses if is_permitted(ip_address(address))]:
        return permitted
    raise ForbiddenTargetError(
        "The url leads to a loopback, private or link-local address: use a public one, or ask "
        "the operator to list its network in WEBHOOK_ALLOWED_NETWORKS.",
        param="url",
    )


def is_permitted(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = IPv4Address(address.packed[-4:])
    if any(address in network for network in settings.WEBHOOK_ALLOWED_NETWORKS):
        return True
    is_special = address.is_multicast or address.is_reserved or not address.is_global
    return not is_special and not any(address in network for network in _ALSO_INTERNAL)
