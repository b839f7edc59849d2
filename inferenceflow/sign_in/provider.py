"""The authorization code flow, with PKCE. Authlib checks the state, the nonce and the ID token."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.django_client import DjangoOAuth2App, OAuth
from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from billing.errors import DomainError, UpstreamError

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
# What Authlib lets through when a reply is not JSON, or is JSON of another shape.
_MALFORMED_REPLY_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_ERROR_MESSAGES = {
    "access_denied": "The sign-in was cancelled, or the identity provider refused it.",
    "mismatching_state": "This sign-in has expired, or was begun in another browser.",
}


@dataclass(frozen=True, kw_only=True)
class Person:
    issuer: str
    subject: str
    email: str  # Empty unless the provider has verified it.
    groups: frozenset[str]


def send_to_provider(request: HttpRequest) -> HttpResponse:
    callback = request.build_absolute_uri(reverse("sign_in:callback"))
    with _safe_errors():
        return _client().authorize_redirect(request, callback)


def returning_person(request: HttpRequest) -> Person:
    client = _client()
    with _safe_errors():
        token = client.authorize_access_token(request)
        if not (claims := token.get("userinfo")):
            raise UpstreamError("The identity provider sent no ID token.")
        # Some providers keep all but the subject out of the ID token.
        if _lacks_claims(claims) and "userinfo_endpoint" in client.server_metadata:
            return _person(claims, client.userinfo(token=token))
    return _person(claims, {})


def _lacks_claims(claims: Mapping[str, Any]) -> bool:
    needs_groups = settings.OIDC_OPERATOR_GROUPS and settings.OIDC_GROUPS_CLAIM not in claims
    return bool(needs_groups) or not _verified_email(claims)


def _person(claims: Mapping[str, Any], more: Mapping[str, Any]) -> Person:
    if not _is_storable(claims["sub"], 255):
        raise UpstreamError("The identity provider sent a malformed subject.")
    groups = {**more, **claims}.get(settings.OIDC_GROUPS_CLAIM)
    listed = groups if isinstance(groups, list) else [groups]
    return Person(
        issuer=claims["iss"],
        subject=claims["sub"],
        email=_verified_email(claims) or _verified_email(more),
        groups=frozenset(group for group in listed if isinstance(group, str)),
    )


def _verified_email(claims: Mapping[str, Any]) -> str:
    is_verified = claims.get("email_verified") in (True, "true")  # Some providers send a string.
    email = claims.get("email")
    return str(email) if is_verified and _is_storable(email, 254) else ""


def _is_storable(claim: object, longest: int) -> bool:
    return isinstance(claim, str) and 0 < len(claim) <= longest and claim.isprintable()


def _client() -> DjangoOAuth2App:
    scope = " ".join(dict.fromkeys(["openid", "email", *settings.OIDC_SCOPES]))
    return _registered(
        settings.OIDC_ISSUER, settings.OIDC_CLIENT_ID, settings.OIDC_CLIENT_SECRET, scope
    )


@functools.cache  # It keeps the provider's metadata and keys.
def _registered(issuer: str, client_id: str, secret: str, scope: str) -> DjangoOAuth2App:
    return OAuth().register(
        "provider",
        client_id=client_id,
        client_secret=secret,
        server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": scope,
            "code_challenge_method": "S256",
            "default_timeout": _TIMEOUT_SECONDS,
        },
    )


@contextlib.contextmanager
def _safe_errors() -> Iterator[None]:
    """Raise provider errors with fixed messages, since anyone can forge their text in a link."""
    try:
        yield
    except AuthlibBaseError as error:
        logger.warning("a sign-in failed: %.60r %.200r", error.error, error.description)
        unknown = "The identity provider's answer was not accepted; the operator's log says why."
        raise DomainError(_ERROR_MESSAGES.get(error.error or "", unknown)) from error
    except _MALFORMED_REPLY_ERRORS as error:
        _registered.cache_clear()  # The reply may have been kept, as its metadata or keys.
        logger.warning("%s sent a malformed reply: %s", settings.OIDC_ISSUER, type(error).__name__)
        raise UpstreamError(
            "The identity provider's reply could not be read. A proxy or a maintenance page may "
            "have answered in its place: try again, or tell the operator."
        ) from error
    except OSError as error:  # The base class of every error from Authlib's HTTP session.
        logger.warning("%s does not answer: %s", settings.OIDC_ISSUER, type(error).__name__)
        raise UpstreamError("The identity provider does not answer just now.") from error
