"""Outside the local stack, nothing starts on a weak secret."""

import os
import runpy
import secrets
from unittest import mock

import pytest
from django.core.exceptions import ImproperlyConfigured

from inferenceflow.settings import payments, security

PRODUCTION = {
    "SECRET_KEY": secrets.token_hex(32),
    "DATABASE_URL": "postgres:////nonexistent/inferenceflow",
    "REDIS_URL": "redis://127.0.0.1:0/0",
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SECRET_KEY", ""),
        ("SECRET_KEY", "unused"),
        ("SECRET_KEY", "ab" * 40),
        ("SECRET_KEY", "django-insecure-" + "0123456789abcdef" * 4),
        ("DATABASE_URL", "postgres://postgres:postgres@db.test/app"),
        ("WORKER_REDIS_URL", "rediss://:ChangeMe@redis.test/0"),
        ("WEBHOOK_ALLOWED_NETWORKS", "10.0.0.0/8,office"),
        ("STRIPE_ENABLED", "true"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    def load(**changes):
        with mock.patch.dict(os.environ, PRODUCTION | changes):
            for module in (security, payments):
                runpy.run_path(module.__file__)

    load()
    with pytest.raises(ImproperlyConfigured, match=name):
        load(**{name: value})


def test_djangos_deployment_check_is_clean(cli):
    check = cli("check", "--deploy", "--fail-level=DEBUG", **PRODUCTION)

    assert check.code == 0, check.stderr
    assert "no issues (0 silenced)" in check.stdout


def test_a_weak_key_stops_a_command_in_one_sentence(cli):
    dispatcher = cli("dispatch", **PRODUCTION | {"SECRET_KEY": "hunter2"})

    assert dispatcher.code
    (sentence,) = dispatcher.stderr.splitlines()
    assert "SECRET_KEY" in sentence
    assert "hunter2" not in sentence
