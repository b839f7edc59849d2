import html
import json
import re
import runpy

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.test import Client

from inferenceflow.settings import sign_in as sign_in_settings
from inferenceflow.sign_in.models import Identity
from tests.api.loopback import serving
from tests.sign_in.conftest import answer

START = "/sign-in/operator"
KIM = {"email": "kim@example.com", "email_verified": True}


def is_in(client):
    return client.get("/admin/billing/tenant/").status_code == 200


@pytest.mark.parametrize(
    "claims",
    [
        KIM,
        KIM | {"email_verified": "true"},
        {"groups": ["staff", "ops"]},
        {"groups": "ops"},
        {"userinfo": KIM},
        {"userinfo": {"groups": ["ops"]}},
    ],
)
def test_a_named_operator_reaches_the_page_they_asked_for(sign_in, client, claims):
    form = client.get("/admin/billing/wallet/", follow=True)
    button = re.search(f'href="({START}[^"]*)"', form.text)[1]

    page = sign_in(html.unescape(button), "kim", **claims)

    assert (page.status_code, page.wsgi_request.path) == (200, "/admin/billing/wallet/")
    assert not User.objects.get().has_usable_password()
    assert page.client.session.get_expiry_age() == pytest.approx(8 * 3600, abs=600)


@pytest.mark.parametrize(
    "claims",
    [
        {},
        KIM | {"email": "sam@example.com"},
        KIM | {"email": "\u212aim@example.com"},
        KIM | {"email_verified": False},
        KIM | {"email_verified": "false"},
        {"email": "kim@example.com"},
        {"email": "kim@example.com", "userinfo": KIM | {"email": "sam@example.com"}},
        {"groups": "devops"},
        {"groups": [{"name": "ops"}], "roles": ["ops"]},
    ],
)
def test_a_stranger_becomes_nobody(sign_in, claims):
    page = sign_in(START, "stranger", **claims)

    assert page.status_code == 403
    assert "is not named as an operator" in page.text
    assert not is_in(page.client)
    assert (User.objects.count(), Identity.objects.count()) == (0, 0)


def test_an_operator_is_their_subject_and_never_a_local_user(sign_in):
    local = User.objects.create_superuser("kim@example.com", "kim@example.com")

    first = sign_in(START, "kim", **KIM).wsgi_request.user
    renamed = sign_in(START, "kim", groups=["ops"]).wsgi_request.user
    successor = sign_in(START, "another", **KIM).wsgi_request.user

    assert renamed == first
    assert len({local.pk, first.pk, successor.pk}) == 3


def test_one_who_is_no_longer_named_loses_their_sessions(sign_in):
    before = sign_in(START, "kim", groups=["ops"]).client

    assert sign_in(START, "kim", groups=[]).status_code == 403
    assert not is_in(before)


def test_only_an_operators_sign_in_renews_their_session(sign_in):
    client = sign_in(START, "kim", groups=["ops"]).client
    ends_at = client.session.get_expiry_date()

    client.get(START)
    assert client.session.get_expiry_date() == ends_at
    client.get(answer(client.get("/sign-in/customer"), "kim", groups=[]))
    assert not is_in(client)


def test_signing_in_undoes_neither_narrowed_permissions_nor_deactivation(sign_in):
    sign_in(START, "kim", **KIM)

    User.objects.update(is_superuser=False)
    assert not is_in(sign_in(START, "kim", **KIM).client)
    User.objects.update(is_active=False)
    assert "deactivated" in sign_in(START, "kim", **KIM).text


@pytest.mark.parametrize("page", ["https://elsewhere.invalid/", "//elsewhere.invalid", "nonsense"])
def test_a_sign_in_leads_to_no_other_site(provider, client, page):
    returned = client.get(answer(client.get(START, {"next": page}), "kim", **KIM))

    assert returned.url == "/admin/"


def test_an_answer_counts_once_and_only_in_the_browser_that_asked(provider, client):
    asked = client.get(START)
    callback, other = answer(asked, "kim", **KIM), Client()
    other.get(START)

    statuses = [each.get(callback).status_code for each in (other, client, client)]

    assert (statuses, is_in(other)) == ([400, 302, 400], False)


def test_a_token_with_another_nonce_is_refused(provider, client):
    asked = client.get(START)
    asked["Location"] = asked.url.replace("nonce=", "nonce=x")

    assert client.get(answer(asked, "kim", **KIM)).status_code == 400
    assert not User.objects.exists()


def test_each_failure_is_a_page_that_says_why(provider, sign_in, client, settings, caplog):
    denied = client.get("/sign-in/callback?error=access_denied")
    settings.OIDC_CLIENT_SECRET = "wrong"
    mistaken = sign_in(START, "kim", **KIM)
    settings.OIDC_ISSUER += "/absent"
    absent = client.get(START)

    assert (denied.status_code, "was cancelled" in denied.text) == (400, True)
    assert (mistaken.status_code, "invalid_client" in caplog.text) == (400, True)
    assert (absent.status_code, "does not answer" in absent.text) == (502, True)


@pytest.mark.parametrize("path", ["/.well-known/openid-configuration", "/token", "/keys"])
@pytest.mark.parametrize("body", [b"<html>Down for maintenance</html>", b"", b"[]"])
def test_a_reply_that_cannot_be_read_is_a_page_that_says_so(
    provider, client, settings, monkeypatch, path, body
):
    def reply(call, wire):
        paths = {"authorization_endpoint": "auth", "token_endpoint": "token", "jwks_uri": "keys"}
        metadata = {"issuer": site.url} | {key: f"{site.url}/{to}" for key, to in paths.items()}
        token = {"access_token": "a", "token_type": "Bearer", "id_token": "a.b.c"}
        sound = json.dumps(token if call.path == "/token" else metadata).encode()
        return 200, {}, body if call.path == path else sound

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(reply) as site:
        settings.OIDC_ISSUER = site.url
        page = client.get(START)
        if page.status_code == 302:
            state = re.search(r"state=(\w+)", page.url)[1]
            page = client.get("/sign-in/callback", {"code": "a", "state": state})

    assert site.calls[-1].path == path
    assert (page.status_code, "could not be read" in page.text) == (502, True)


def test_without_a_provider_there_is_no_sign_in(client, settings):
    settings.SECURE_SSL_REDIRECT = False

    for path in (START, "/sign-in/callback", "/sign-in/customer"):
        assert client.get(path).status_code == 404
    assert START not in client.get("/admin/login/").text
    assert "/sign-in/customer" not in client.get("/sign-in").text


@pytest.mark.parametrize(
    ("address", "cause"),
    [("http://id.invalid", "https://"), ("https://id.invalid", "needs OIDC_CLIENT_ID")],
)
def test_an_unsafe_or_partial_setting_stops_the_start(monkeypatch, address, cause):
    monkeypatch.setenv("OIDC_ISSUER", address)
    monkeypatch.delenv("OIDC_CLIENT_ID", raising=False)

    with pytest.raises(ImproperlyConfigured, match=cause):
        runpy.run_path(sign_in_settings.__file__)
