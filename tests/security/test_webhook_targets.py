"""Which addresses a webhook may reach. The resolver and the sockets are stand-ins: nothing here
looks a name up or connects to anything."""

import socket
from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest

from inferenceflow.models import Delivery, WebhookEndpoint
from inferenceflow.webhooks.endpoints import create_endpoint
from inferenceflow.webhooks.targets import ForbiddenTargetError, is_permitted
from inferenceflow.webhooks.transport import send
from tests.factories import make_customer

LISTED = "127.0.0.2"
INTERNAL = [
    *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
    *("100.64.0.1", "192.0.0.100", "224.0.0.1", "255.255.255.255", "240.0.0.1"),
    *("::1", "::", "fe80::1", "fd12::1", "fec0::1", "ff0e::1"),
    *("::ffff:10.1.2.3", "::10.1.2.3", "64:ff9b::10.1.2.3", "2002:a01:203::1"),
]


@pytest.fixture
def network(monkeypatch):
    """`answers` holds what the next lookups of a name give; `dialled`, what was asked for."""
    network, parse = SimpleNamespace(answers=[], dialled=[]), socket.getaddrinfo

    def resolve(host, port, *args, **options):
        hosts = network.answers.pop(0) if host == "hooks.test" else [host]
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [entry for each in hosts for entry in parse(each, port, **numeric)]

    def connect(self, address):
        network.dialled.append(address[0])
        raise ConnectionRefusedError

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket.socket, "connect_ex", connect)
    return network


def send_to(url):
    return send(Delivery(endpoint=WebhookEndpoint(url=url), event_type="batch.failed"))


@pytest.mark.parametrize("address", INTERNAL)
def test_an_internal_address_is_refused_however_it_is_reached(network, address):
    network.answers = [[address]]

    for host in (f"[{address}]" if ":" in address else address, "hooks.test"):
        assert "WEBHOOK_ALLOWED_NETWORKS" in send_to(f"http://{host}/").error
    assert network.dialled == []


@pytest.mark.parametrize("host", ["2130706433", "0x7f.1", "127.1"])
def test_other_spellings_are_refused_when_the_endpoint_is_made(db, network, host):
    with pytest.raises(ForbiddenTargetError):
        create_endpoint(make_customer().tenant, name="a", url=f"http://{host}/", event_types=[])


def test_only_the_address_that_was_checked_is_dialled(network, settings, monkeypatch):
    settings.WEBHOOK_ALLOWED_NETWORKS = [ip_network(LISTED)]
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.3:1")
    network.answers = [["127.0.0.1", LISTED], ["127.0.0.1"]]

    assert "cannot be reached" in send_to("https://hooks.test/").error
    assert "WEBHOOK_ALLOWED_NETWORKS" in send_to("https://hooks.test/").error
    assert network.dialled == [LISTED]


@pytest.mark.parametrize("address", ["8.8.8.8", "2606:4700::1111", "64:ff9b::8.8.8.8"])
def test_a_public_address_needs_no_listing(address):
    assert is_permitted(ip_address(address))
