"""Tenants and their API keys."""

import base64
import hashlib
import secrets

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from billing import allowances, ledger
from billing.errors import ConflictError, DomainError, NotFoundError
from billing.models import ApiKey, Tenant, Wallet

KEY_PREFIX = "sk-if-"
MAX_WEIGHT = 1_000_000


@transaction.atomic
def create_tenant(
    name: str,
    *,
    credit_micro_usd: int = 0,
    monthly_allowance_micro_usd: int = 0,
    weight: int = 1,
    internal_use: str = "",
) -> Tenant:
    name = name.strip()
    if not 0 < len(name) <= 200 or not name.isprintable():
        raise DomainError("A tenant's name has 1 to 200 printable characters.", param="name")
    if not 1 <= weight <= MAX_WEIGHT:
        raise DomainError(f"A weight is a whole number from 1 to {MAX_WEIGHT:,}.", param="weight")
    terms = {
        "monthly_allowance_micro_usd": monthly_allowance_micro_usd,
        "weight": weight,
        "internal_use": internal_use,
    }
    tenant, created = Tenant.objects.get_or_create(name=name, defaults=terms)
    if not created:
        raise ConflictError(f"A tenant named {name!r} exists already: choose another name.")
    Wallet.objects.create(tenant=tenant)
    if credit_micro_usd:
        source = f"opening:{tenant.pk}"
        ledger.credit(tenant.pk, credit_micro_usd, source=source, memo="Opening credit")
    if monthly_allowance_micro_usd:
        allowances.refill(tenant, timezone.now())
    return tenant


def internal_tenants() -> QuerySet[Tenant]:
    """The tenants that the service made for its own work, whatever they are named now."""
    return Tenant.objects.exclude(internal_use="")


def tenant_named(name: str) -> Tenant:
    tenant = Tenant.objects.filter(name=name.strip()).first() if name.isprintable() else None
    if tenant is None:
        raise NotFoundError(f"No tenant is named {name!r}: make one with create_tenant.")
    return tenant


def secret_from(entropy: bytes) -> str:
    """A key's secret, made of 32 unpredictable bytes."""
    return KEY_PREFIX + base64.urlsafe_b64encode(entropy).decode().rstrip("=")


def issue_key(tenant: Tenant, *, name: str = "", secret: str = "") -> str:
    """Create an API key and return its secret, by default a random one. Only a hash is stored."""
    secret = secret or secret_from(secrets.token_bytes(32))
    hint = f"{KEY_PREFIX}...{secret[-4:]}"
    ApiKey.objects.create(tenant=tenant, name=name, hint=hint, digest=_digest(secret))
    return secret


def revoke_key(key: ApiKey) -> None:
    ApiKey.objects.filter(pk=key.pk, revoked_at=None).update(revoked_at=timezone.now())


def key_with(secret: str) -> ApiKey | None:
    """The key that has this secret, even if it is revoked."""
    return ApiKey.objects.select_related("tenant").filter(digest=_digest(secret)).first()


def authenticate(secret: str) -> ApiKey | None:
    key = key_with(secret)
    return key if key and not key.revoked_at else None


def _digest(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow password hash would only slow every call.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
