import importlib
import json
import subprocess
import sys
from urllib.parse import quote

import pytest
import requests
from django.test import Client
from django.urls import clear_url_caches

import inferenceflow.sign_in.urls
import inferenceflow.urls
from tests.scheduling.conftest import harness, model  # noqa: F401

CLIENT_ID, CLIENT_SECRET = "inferenceflow", "its-secret"


def answer(redirect, subject, **claims):
    """Where the provider sends this person's browser back to."""
    cookies = {"person": quote(json.dumps({"sub": subject, **claims}))}
    reply = requests.get(redirect.url, cookies=cookies, allow_redirects=False, timeout=60)
    return reply.headers["Location"]


def reload_routes():
    importlib.reload(inferenceflow.sign_in.urls)
    importlib.reload(inferenceflow.urls)
    clear_url_caches()


@pytest.fixture(scope="package")
def issuer():
    command = [sys.executable, "-m", "tests.sign_in.provider_site", CLIENT_ID, CLIENT_SECRET]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://localhost:{int(process.stdout.readline())}/o"
        finally:
            process.kill()


@pytest.fixture
def provider(issuer, settings, db, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost")
    settings.SECURE_SSL_REDIRECT = False
    settings.OIDC_ISSUER = issuer
    settings.OIDC_CLIENT_ID, settings.OIDC_CLIENT_SECRET = CLIENT_ID, CLIENT_SECRET
    settings.OIDC_OPERATOR_EMAILS = ["Kim@example.com"]
    settings.OIDC_OPERATOR_GROUPS = ["ops"]
    settings.PUBLIC_BETA_ENABLED = True
    reload_routes()
    yield
    settings.OIDC_ISSUER = ""
    reload_routes()


@pytest.fixture
def sign_in(provider):
    """Gives the last page, whose `client` is a new browser."""

    def sign_in(path, subject, **claims):
        client = Client()
        return client.get(answer(client.get(path), subject, **claims), follow=True)

    return sign_in
