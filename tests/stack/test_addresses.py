import pytest

from inferenceflow.stack import addresses
from inferenceflow.stack.addresses import Addresses
from inferenceflow.stack.errors import StackError

LOCAL = ["localhost", "127.0.0.1", "[::1]"]


@pytest.mark.parametrize("listen", [None, "localhost", "127.0.0.1"])
def test_loopback_is_shared_with_nobody(listen):
    assert not Addresses.of(listen).is_shared


def test_an_address_is_served_beside_loopback():
    found = Addresses.of("127.0.0.2")

    assert found.bound == ("127.0.0.1", "127.0.0.2")
    assert found.allowed_hosts == [*LOCAL, "127.0.0.2"]


def test_every_address_is_announced_as_one_that_can_be_reached(monkeypatch):
    monkeypatch.setattr(addresses, "is_free", lambda *_: True)
    monkeypatch.setattr(addresses, "_own_addresses", lambda: ["127.0.0.1", "10.0.0.5", "10.1.0.5"])
    monkeypatch.setattr("socket.gethostname", lambda: "control")

    found = Addresses.of("0.0.0.0")

    assert (found.bound, found.url(80)) == (("0.0.0.0",), "http://10.0.0.5:80")
    assert found.allowed_hosts == [*LOCAL, "10.0.0.5", "10.1.0.5", "control"]
    assert Addresses.of("[fd00::5]").url(80) == "http://[fd00::5]:80"


def test_another_machines_address_is_refused(monkeypatch):
    monkeypatch.setattr(addresses, "is_free", lambda *_: False)

    with pytest.raises(StackError, match=r"not an address of this machine.*127\.0\.0\.1"):
        Addresses.of("10.0.0.6")


def test_a_name_that_leads_to_loopback_is_refused(monkeypatch):
    """Debian gives a machine's own name the address 127.0.1.1."""
    monkeypatch.setattr(addresses, "_resolve", lambda _: "127.0.1.1")

    with pytest.raises(StackError, match="no other can reach"):
        Addresses.of("control")
