"""Maps an authenticated OIDC user to an operator or a customer, or refuses them."""

import secrets
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet

from billing import tenants
from billing.errors import DomainError
from billing.models import Tenant
from inferenceflow.sign_in.models import Identity
from inferenceflow.sign_in.provider import Person

BLOCKED = "This account has been blocked by the service's operator."


class NotAllowedError(DomainError):
    code = "not_allowed"


def admit_operator(person: Person) -> User:
    """Get or create the operator's Django user. A local user of that name is never reused."""
    if not _is_named_as_operator(person):
        known = Identity.objects.filter(issuer=person.issuer, subject=person.subject)
        # Clearing `is_staff` also ends a former operator's admin sessions.
        User.objects.filter(pk__in=known.values("user")).update(is_staff=False)
        who = person.email or "This account, which has no verified email,"
        raise NotAllowedError(f"{who} is not named as an operator of this service.")
    with transaction.atomic():
        identity = _lock_identity(person)
        user = identity.user or User.objects.create_superuser(
            _unused_name(User.objects.all(), "username", person)
        )
        if not user.is_active:
            raise NotAllowedError("This operator's account has been deactivated.")
        user.is_staff, user.email = True, person.email
        user.save(update_fields=["is_staff", "email"])
        identity.user = user
        identity.save()
    return user


@transaction.atomic
def admit_customer(person: Person) -> Identity:
    """Get the customer's identity. The first sign-in creates a tenant with an empty wallet."""
    identity = _lock_identity(person)
    identity.tenant = identity.tenant or tenants.create_tenant(
        _unused_name(Tenant.objects.all(), "name", person)
    )
    identity.save()
    return identity


def _is_named_as_operator(person: Person) -> bool:
    # Lower-case as bytes: Unicode's rules would also turn lookalikes (the kelvin sign) into k.
    emails = {email.encode().lower() for email in settings.OIDC_OPERATOR_EMAILS}
    is_in_group = not person.groups.isdisjoint(settings.OIDC_OPERATOR_GROUPS)
    return is_in_group or person.email.encode().lower() in emails


def _lock_identity(person: Person) -> Identity:
    identities = Identity.objects.select_for_update()
    identity, _ = identities.get_or_create(issuer=person.issuer, subject=person.subject)
    if identity.is_blocked:
        raise NotAllowedError(BLOCKED)
    identity.email = person.email
    return identity


def _unused_name(rows: QuerySet[Any], field: str, person: Person) -> str:
    """An unused name: the email, with a random suffix if it is missing or taken."""
    name = User.normalize_username(person.email).strip()[:140]
    if name and not rows.filter(**{field: name}).exists():
        return name
    return f"{name or 'user'}-{secrets.token_hex(4)}"
