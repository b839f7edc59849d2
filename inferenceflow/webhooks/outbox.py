"""The transactional outbox: turns job events into deliveries, and records each attempt."""

from collections.abc import Collection
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import OuterRef, QuerySet, Subquery
from django.utils import timezone

from inferenceflow.webhooks.models import Delivery, WebhookEndpoint, new_event_id
from inferenceflow.webhooks.transport import Reply
from scheduling.models import Event

# The schedule that Standard Webhooks recommends: ten attempts over about three days.
RETRY_DELAYS = [
    timedelta(seconds=5),
    *(timedelta(minutes=minutes) for minutes in (5, 30)),
    *(timedelta(hours=hours) for hours in (2, 5, 10, 14, 20, 24)),
]
# An attempt whose process died is made again after this long.
CLAIM_TIMEOUT = timedelta(seconds=45)
_GONE = 410
_EVENT_FIELDS = ("kind", "response_id", "created_at", "job__public_id", "job__tenant")
_EVENTS_PER_RELAY = 5000


@transaction.atomic
def relay_events() -> None:
    """Replace each recorded event with a delivery to each endpoint that asked for it."""
    waiting = Event.objects.select_for_update(skip_locked=True, of=["self"])
    events = list(
        waiting.select_related("job").only(*_EVENT_FIELDS).order_by("pk")[:_EVENTS_PER_RELAY]
    )
    endpoints = list(_enabled().filter(tenant__in={event.job.tenant_id for event in events}))
    Delivery.objects.bulk_create(row for event in events for row in _deliveries(event, endpoints))
    Event.objects.filter(pk__in=[event.pk for event in events]).delete()


def _enabled() -> QuerySet[WebhookEndpoint]:
    return WebhookEndpoint.objects.filter(deleted_at=None, disabled_at=None)


def _deliveries(event: Event, endpoints: list[WebhookEndpoint]) -> list[Delivery]:
    event_id = new_event_id()
    return [
        Delivery(
            endpoint=endpoint,
            event_id=event_id,
            event_type=event.kind,
            batch_id=event.response_id or event.job.public_id,
            created_at=event.created_at,
        )
        for endpoint in endpoints
        if endpoint.tenant_id == event.job.tenant_id and event.kind in endpoint.event_types
    ]


def due() -> QuerySet[Delivery]:
    return Delivery.objects.filter(next_attempt_at__lte=timezone.now(), endpoint__in=_enabled())


def claim(count: int, *, busy_endpoints: Collection[int]) -> list[Delivery]:
    """Claim the longest-due deliveries, one per endpoint. Needs the sender's task lock."""
    # One index lookup for each endpoint, since background responses can leave it a long backlog.
    its_due = Delivery.objects.filter(endpoint=OuterRef("pk"), next_attempt_at__lte=timezone.now())
    head = Subquery(its_due.order_by("next_attempt_at", "pk").values("pk")[:1])
    heads = _enabled().exclude(pk__in=busy_endpoints).values(head=head)
    oldest = Delivery.objects.filter(pk__in=heads).order_by("next_attempt_at")
    claimed = list(oldest.select_related("endpoint")[:count])
    rows = Delivery.objects.filter(pk__in=[delivery.pk for delivery in claimed])
    rows.update(next_attempt_at=timezone.now() + CLAIM_TIMEOUT)
    return claimed


@transaction.atomic
def record(delivery: Delivery, reply: Reply) -> None:
    now = timezone.now()
    # What an earlier URL answered says nothing of the endpoint as it is now.
    endpoint = WebhookEndpoint.objects.filter(pk=delivery.endpoint_id, url=delivery.endpoint.url)
    endpoint.update(last_error=reply.error)
    is_retried = reply.error and delivery.attempts < len(RETRY_DELAYS)
    Delivery.objects.filter(pk=delivery.pk).update(
        attempts=delivery.attempts + 1,
        last_error=reply.error,
        delivered_at=None if reply.error else now,
        next_attempt_at=now + RETRY_DELAYS[delivery.attempts] if is_retried else None,
    )
    if reply.status_code == _GONE and endpoint.update(disabled_at=now):
        abandon(delivery.endpoint)


def abandon(endpoint: WebhookEndpoint) -> None:
    endpoint.deliveries.exclude(next_attempt_at=None).update(next_attempt_at=None)


def delete_old_deliveries() -> None:
    old = timezone.now() - max(timedelta(days=settings.RETENTION_DAYS), timedelta(days=7))
    Delivery.objects.filter(created_at__lt=old).delete()
