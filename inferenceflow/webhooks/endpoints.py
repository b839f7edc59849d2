"""A tenant's webhook endpoints."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone

from billing.errors import DomainError, LimitReachedError, NotFoundError
from billing.models import Tenant
from inferenceflow.webhooks import outbox, targets, transport
from inferenceflow.webhooks.models import Delivery, WebhookEndpoint, new_signing_secret
from scheduling.locks import Lock, lock, try_task_lock
from scheduling.models import Job

EVENT_TYPES = [f"batch.{status}" for status in Job.Status.values if status not in Job.ACTIVE]
EVENT_TYPES += [f"response.{end}" for end in ("completed", "incomplete", "failed", "cancelled")]
_SECRET_OVERLAP = timedelta(hours=24)


def endpoints_of(tenant: Tenant) -> QuerySet[WebhookEndpoint]:
    return WebhookEndpoint.objects.filter(tenant=tenant, deleted_at=None)


def get_endpoint(tenant: Tenant, public_id: str) -> WebhookEndpoint:
    found = public_id.isprintable() and endpoints_of(tenant).filter(public_id=public_id).first()
    if not found:
        message = f"There is no webhook endpoint {public_id[:80]!r}."
        raise NotFoundError(message, code="webhook_endpoint_not_found")
    return found


def create_endpoint(
    tenant: Tenant, *, name: str, url: str, event_types: list[str]
) -> WebhookEndpoint:
    _check_url(url)
    with transaction.atomic():
        lock(Lock.SUBMISSION, tenant.pk)
        if endpoints_of(tenant).count() >= (limit := settings.MAX_WEBHOOK_ENDPOINTS):
            message = f"A tenant has at most {limit} webhook endpoints: delete one first."
            raise LimitReachedError(message, code="too_many_webhook_endpoints")
        return WebhookEndpoint.objects.create(
            tenant=tenant, name=name, url=url, event_types=event_types
        )


def update_endpoint(endpoint: WebhookEndpoint, **fields: Any) -> None:
    """Update an endpoint. Setting the URL, even unchanged, re-enables it after a 410."""
    if "url" in fields:
        _check_url(fields["url"])
        fields["disabled_at"] = None
    if changes := {k: v for k, v in fields.items() if getattr(endpoint, k) != v}:
        _change(endpoint, **changes)


def rotate_secret(endpoint: WebhookEndpoint, *, keep_old: bool) -> None:
    _change(
        endpoint,
        secret=new_signing_secret(),
        old_secret=F("secret") if keep_old else "",
        old_secret_expires_at=timezone.now() + _SECRET_OVERLAP if keep_old else None,
    )


@transaction.atomic
def delete_endpoint(endpoint: WebhookEndpoint) -> None:
    _change(endpoint, deleted_at=timezone.now(), url="", secret="", old_secret="")
    outbox.abandon(endpoint)


def send_sample(endpoint: WebhookEndpoint, event_type: str) -> int:
    """Send a test event and return its HTTP status. One per tenant: each blocks a web thread."""
    with try_task_lock(f"webhook sample of {endpoint.tenant_id}") as acquired:
        if not acquired:
            message = "Another of your webhook tests is running: wait for its answer."
            raise LimitReachedError(message, code="webhook_test_running")
        subject = "batch_test" if event_type.startswith("batch.") else "resp_test"
        sample = Delivery(endpoint=endpoint, event_type=event_type, batch_id=subject)
        reply = transport.send(sample)
    if reply.status_code is None:
        raise DomainError(reply.error, code="webhook_unreachable")
    return reply.status_code


def _check_url(text: str) -> None:
    """Refuse a forbidden URL early. Each delivery checks again, since DNS records change."""
    with suppress(OSError):
        targets.permitted_addresses(targets.parse_url(text))


def _change(endpoint: WebhookEndpoint, **fields: Any) -> None:
    WebhookEndpoint.objects.filter(pk=endpoint.pk).update(updated_at=timezone.now(), **fields)
    endpoint.refresh_from_db()
