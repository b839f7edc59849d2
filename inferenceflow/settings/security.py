"""Secrets, HTTPS and allowed hosts. Only the local stack, on loopback, skips the checks."""

import ipaddress
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured

from inferenceflow.settings.environment import env

_LOOPBACK = ["localhost", "127.0.0.1", "[::1]"]
_WEAK_PASSWORDS = {"admin", "changeme", "inferenceflow", "password", "postgres", "redis", "secret"}
_PLACEHOLDER_MARKS = ("insecure", "changeme", "change-me", "change_me", "replace-me")


def _refuse_weak_key(key: str) -> None:
    is_placeholder = any(mark in key.lower() for mark in _PLACEHOLDER_MARKS)
    if len(key) < 50 or len(set(key)) < 8 or is_placeholder:
        raise ImproperlyConfigured(
            "SECRET_KEY is missing, short or a placeholder; set it to 50 or more random "
            "characters, as `openssl rand -hex 32` prints"
        )


def _refuse_default_password(name: str) -> None:
    url = urlsplit(env.str(name, default=""))
    is_remote = url.hostname not in (None, "::1", *_LOOPBACK)
    if is_remote and unquote(url.password or "").lower() in _WEAK_PASSWORDS:
        raise ImproperlyConfigured(f"{name} has a default password; give the server a random one")


def _networks(name: str, texts: list[str]) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        return [ipaddress.ip_network(text.strip(), strict=False) for text in texts]
    except ValueError as error:
        raise ImproperlyConfigured(f"{name} lists networks such as 10.2.0.0/16: {error}") from None


LOCAL_STACK = env.bool("LOCAL_STACK", default=False)
# Read raw: django-environ takes a value that starts with $ for the name of another variable.
SECRET_KEY = env.ENVIRON.get("SECRET_KEY", "")
if not LOCAL_STACK:
    _refuse_weak_key(SECRET_KEY)
    for _name in ("DATABASE_URL", "REDIS_URL", "WORKER_REDIS_URL"):
        _refuse_default_password(_name)

ALLOWED_HOSTS = env.list("ALLOWED_HOSTS", default=_LOOPBACK)
HTTPS_ONLY = env.bool("HTTPS_ONLY", default=not LOCAL_STACK)
SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = HTTPS_ONLY
SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = HTTPS_ONLY
SECURE_HSTS_SECONDS = 365 * 24 * 3600 if HTTPS_ONLY else 0
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "UserAttributeSimilarity")
]

# Gunicorn reads this too, for X-Forwarded-Proto. Here it is for X-Forwarded-For.
_proxies = {text.strip() for text in env.list("FORWARDED_ALLOW_IPS", default=["127.0.0.1", "::1"])}
TRUSTS_ANY_PROXY = "*" in _proxies
PROXY_NETWORKS = _networks("FORWARDED_ALLOW_IPS", sorted(_proxies - {"*", ""}))

# Where webhooks may go besides the public internet.
_webhook_networks = env.list("WEBHOOK_ALLOWED_NETWORKS", default=[])
WEBHOOK_ALLOWED_NETWORKS = _networks("WEBHOOK_ALLOWED_NETWORKS", _webhook_networks)
# For debugging only: an exception's message may quote a prompt, an answer or a key.
LOG_ERROR_MESSAGES = env.bool("LOG_ERROR_MESSAGES", default=False)
