"""Sign-in through an OpenID Connect provider."""

from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from inferenceflow.settings.environment import env


def _names(setting: str) -> list[str]:
    return [name.strip() for name in env.list(setting, default=[]) if name.strip()]


def _is_safe(issuer: str) -> bool:
    url = urlsplit(issuer)
    is_local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
    return is_local or (url.scheme == "https" and bool(url.hostname))


OIDC_ISSUER = env.str("OIDC_ISSUER", default="").strip()
OIDC_CLIENT_ID = env.str("OIDC_CLIENT_ID", default="").strip()
OIDC_CLIENT_SECRET = env.ENVIRON.get("OIDC_CLIENT_SECRET", "").strip()  # Raw, as SECRET_KEY is.
OIDC_SCOPES = _names("OIDC_SCOPES")
OIDC_OPERATOR_EMAILS = _names("OIDC_OPERATOR_EMAILS")
OIDC_OPERATOR_GROUPS = _names("OIDC_OPERATOR_GROUPS")
OIDC_GROUPS_CLAIM = env.str("OIDC_GROUPS_CLAIM", default="groups")
PUBLIC_BETA_ENABLED = env.bool("PUBLIC_BETA_ENABLED", default=False)

if OIDC_ISSUER and not _is_safe(OIDC_ISSUER):
    raise ImproperlyConfigured("OIDC_ISSUER must start with https://, unless it is on loopback")
if OIDC_ISSUER and not (OIDC_CLIENT_ID and OIDC_CLIENT_SECRET):
    raise ImproperlyConfigured("OIDC_ISSUER needs OIDC_CLIENT_ID and OIDC_CLIENT_SECRET")
