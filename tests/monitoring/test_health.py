import pytest
from django.db import OperationalError, connection
from django.db.migrations.recorder import MigrationRecorder


@pytest.fixture(autouse=True)
def _behind_a_proxy(db, settings, redis_url):
    """Require HTTPS and a known host name, which probes must bypass."""
    settings.REDIS_URL, settings.METRICS_TOKEN = redis_url, "the-token"
    settings.SECURE_SSL_REDIRECT, settings.ALLOWED_HOSTS = True, ["api.test"]


def probe(client, path):
    response = client.get(path, headers={"Host": "10.0.0.7"})
    return response.status_code, response.json()


def test_a_probe_needs_no_key_host_name_or_tls(client):
    assert probe(client, "/healthz") == (200, {"web": "ok"})
    assert probe(client, "/readyz") == (200, {"database": "ok", "redis": "ok"})


def test_without_its_servers_the_web_is_alive_but_not_ready(client, settings):
    def refuse(*_):
        raise OperationalError("password for db.internal")

    settings.REDIS_URL = "redis://127.0.0.1:0/0"
    with connection.execute_wrapper(refuse):
        assert probe(client, "/healthz")[0] == 200
        assert probe(client, "/readyz") == (
            503,
            dict.fromkeys(["database", "redis"], "unreachable"),
        )
        metrics = client.get("/metrics", headers={"Authorization": "Bearer the-token"})

    assert (metrics.status_code, "internal" in metrics.text) == (503, False)


def test_the_web_is_not_ready_before_its_migrations(client):
    MigrationRecorder(connection).migration_qs.filter(app="sessions").delete()

    assert probe(client, "/readyz") == (503, {"database": "not migrated", "redis": "ok"})
