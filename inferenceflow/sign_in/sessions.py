"""A customer's session, opened with an API key or an identity. A customer is not a Django user.

The session stores only an id, which is checked at each request. So it ends as soon as its key is
revoked or its identity is blocked.
"""

from dataclasses import dataclass

from django.conf import settings
from django.http import HttpRequest
from django.middleware.csrf import rotate_token

from billing import tenants
from billing.models import ApiKey, Tenant
from inferenceflow.sign_in.identities import BLOCKED, NotAllowedError
from inferenceflow.sign_in.models import Identity

_IDENTITY = "sign_in_identity"
_KEY = "sign_in_key"
_WANTS_KEY = "sign_in_wants_key"


@dataclass(frozen=True, slots=True)
class Customer:
    tenant: Tenant
    key: ApiKey | None  # None for a person from the identity provider.

    @property
    def submitter(self) -> ApiKey | Tenant:
        return self.key or self.tenant


def open_for_key(request: HttpRequest, secret: str) -> None:
    key = tenants.authenticate(secret)
    if key is None:
        raise NotAllowedError("This API key is wrong or was revoked.")
    if _is_blocked(key.tenant):
        raise NotAllowedError(BLOCKED)
    close(request)
    request.session[_KEY] = key.pk


def open_for_identity(request: HttpRequest, identity: Identity) -> None:
    request.session.flush()  # Its new expiry would extend an operator's session unchecked.
    rotate_token(request)
    request.session[_IDENTITY] = identity.pk
    request.session[_WANTS_KEY] = bool(identity.tenant and not identity.tenant.keys.exists())


def close(request: HttpRequest) -> None:
    """Sign the customer out. An operator in the same browser stays signed in to the admin."""
    for name in (_IDENTITY, _KEY, _WANTS_KEY):
        request.session.pop(name, None)
    request.session.cycle_key()
    rotate_token(request)  # A form in another tab must not act for the next tenant.


def customer_of(request: HttpRequest) -> Customer | None:
    if key_id := request.session.get(_KEY):
        keys = ApiKey.objects.select_related("tenant__wallet")
        key = keys.filter(pk=key_id, revoked_at=None).first()
        return Customer(key.tenant, key) if key and not _is_blocked(key.tenant) else None
    if settings.PUBLIC_BETA_ENABLED and (identity_id := request.session.get(_IDENTITY)):
        identities = Identity.objects.select_related("tenant__wallet")
        identity = identities.filter(pk=identity_id, is_blocked=False).first()
        return Customer(identity.tenant, None) if identity and identity.tenant else None
    return None


def wants_first_key(request: HttpRequest) -> bool:
    """Whether this is a new tenant's first sign-in, and its first key has yet to be shown."""
    return bool(request.session.get(_WANTS_KEY))


def note_first_key(request: HttpRequest) -> None:
    request.session.pop(_WANTS_KEY, None)


def _is_blocked(tenant: Tenant) -> bool:
    return Identity.objects.filter(tenant=tenant, is_blocked=True).exists()
