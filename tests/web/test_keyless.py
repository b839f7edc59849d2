"""The limits on calls that have no valid key."""

import ipaddress

import pytest
import redis
from django.contrib.auth.models import User
from django.test import RequestFactory

from inferenceflow.web.callers import keyless_caller
from tests.api.calls import error_of


@pytest.fixture
def _two_calls_a_minute(settings, redis_url, db):
    settings.REDIS_URL, settings.MAX_KEYLESS_REQUESTS_PER_MINUTE = redis_url, 2
    with redis.Redis.from_url(redis_url) as server:
        server.flushall()
        yield
        server.flushall()


@pytest.mark.usefixtures("_two_calls_a_minute")
def test_an_address_is_limited_but_not_its_valid_keys_or_its_probes(client, customer):
    assert client.get("/v1/files").status_code == 401
    assert client.get("/admin/login/").status_code == 200

    for path in ("/v1/files", "/admin/login/", "/docs/", "/nothing"):
        refusal = client.get(path, headers={"Authorization": "Bearer wrong"})
        assert error_of(refusal, 429)["code"] == "rate_limit_exceeded"
        assert 1 <= int(refusal.headers["Retry-After"]) <= 60
    key = {"Authorization": f"Bearer {customer.secret}"}
    assert client.get("/v1/files", headers=key).status_code == 200
    assert client.get("/readyz").status_code == 200
    assert client.get("/v1/files", REMOTE_ADDR="192.0.2.1").status_code == 401


@pytest.mark.usefixtures("_two_calls_a_minute")
def test_signing_in_lifts_the_limit_and_a_made_up_cookie_does_not(client):
    def statuses(**cookie):
        return [client.get("/docs/", **cookie).status_code for _ in range(3)]

    client.force_login(User.objects.create_superuser("kim"))
    assert statuses() == [200] * 3

    assert statuses(HTTP_COOKIE=f"sessionid={0:032}") == [200, 200, 429]


@pytest.mark.parametrize(
    ("proxies", "peer", "forwarded", "client"),
    [
        ("10.0.0.0/8", "192.0.2.1", "198.51.100.1", "192.0.2.1"),
        ("10.0.0.0/8", "10.0.0.1", "198.51.100.1, 192.0.2.1, 10.0.0.2", "192.0.2.1"),
        ("10.0.0.0/8", "::ffff:10.0.0.1", "192.0.2.1", "192.0.2.1"),
        ("10.0.0.0/8", "10.0.0.1", "192.0.2.1:50123", "192.0.2.1"),
        ("10.0.0.0/8", "10.0.0.1", "192.0.2.1, unknown", "10.0.0.1"),
        ("10.0.0.0/8", "10.0.0.1", "", "10.0.0.1"),
        ("*", "172.17.0.1", "198.51.100.1, 192.0.2.1", "192.0.2.1"),
        ("*", "172.17.0.1", "2001:db8::1", "2001:db8::2"),
    ],
)
def test_only_a_trusted_proxy_names_the_client(settings, proxies, peer, forwarded, client):
    settings.TRUSTS_ANY_PROXY = proxies == "*"
    settings.PROXY_NETWORKS = [] if proxies == "*" else [ipaddress.ip_network(proxies)]

    def caller(address, forwarded=""):
        return keyless_caller(
            RequestFactory().get("/", REMOTE_ADDR=address, HTTP_X_FORWARDED_FOR=forwarded)
        )

    assert caller(peer, forwarded) == caller(client)
    assert caller(client) != caller("198.51.100.1")
