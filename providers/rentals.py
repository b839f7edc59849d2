"""An instance's lifecycle: a stored intent, one create call, and a delete confirmed by a read.

Each transition names the states that it starts from, since an operator and the watchdog can race.
"""

import contextlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from time import sleep
from typing import Any

from django.conf import settings
from django.db import connection, transaction
from django.db.models import Sum
from django.utils import timezone

from providers.clients.base import Launch
from providers.clients.runpod import RunPod
from providers.discovery import runpod
from providers.errors import OutcomeUnknownError, ProviderError
from providers.models import HOUR, Instance
from providers.offers import Lifecycle, Machine, Offer

NAME_PREFIX = "inferenceflow-"
LOOKUP_DELAYS_SECONDS = (0, 1, 2, 4, 8)
DELETE_DELAYS_SECONDS = (0, 1, 2, 4)

State = Instance.State


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    model_name: str
    image: str
    disk_gb: int
    duration: timedelta
    budget_micro_usd: int
    key: str = ""
    name: str = ""  # Empty for a random one.


def new_name() -> str:
    return NAME_PREFIX + secrets.token_hex(8)


def rented_gpus() -> int:
    """The GPUs of all open instances, including intents that may have created a pod."""
    return Instance.objects.open().aggregate(gpus=Sum("gpu_count"))["gpus"] or 0


def check_terms(terms: Terms) -> None:
    if not settings.PROVISIONING_ENABLED:
        raise ProviderError("Renting is switched off: set PROVISIONING_ENABLED=true.")
    if not 0 < terms.duration / HOUR <= settings.MAX_RENTAL_HOURS:
        hours = settings.MAX_RENTAL_HOURS
        raise ProviderError(f"The length must be above 0 and within MAX_RENTAL_HOURS ({hours:g}).")
    if not 0 < terms.budget_micro_usd <= settings.MAX_RENTAL_SPEND_MICRO_USD:
        usd = settings.MAX_RENTAL_SPEND_MICRO_USD / 10**6
        raise ProviderError(
            f"The budget must be above 0 and within MAX_RENTAL_SPEND_USD ({usd:g})."
        )
    if not 1 <= terms.disk_gb <= 10_000:
        raise ProviderError("The disk must be from 1 to 10,000 GB.")
    if len(terms.image.split()) != 1 or not terms.image.isprintable():
        raise ProviderError("The image must be one reference, such as NAME@sha256:DIGEST.")
    if len(terms.key) > 200 or not terms.key.isprintable():
        raise ProviderError("A rental's key has up to 200 printable characters.")


@transaction.atomic(durable=True)
def store_intent(offer: Offer, terms: Terms) -> tuple[Instance, bool]:
    """Returns the instance for `terms.key`, and whether it is new and so needs a create call."""
    check_terms(terms)
    with connection.cursor() as cursor:  # Or concurrent rentals could exceed MAX_RENTED_GPUS.
        cursor.execute(f"LOCK TABLE {Instance._meta.db_table} IN SHARE ROW EXCLUSIVE MODE")
    if earlier := rental_with_key(terms.key):
        return earlier, False
    _check_offer(offer)
    now = timezone.now()
    return Instance.objects.create(
        name=terms.name or new_name(),
        key=terms.key,
        provider=offer.provider,
        key_fingerprint=runpod().fingerprint,
        model_name=terms.model_name,
        offer_id=offer.id,
        gpu_name=offer.gpu_name,
        gpu_count=offer.gpu_count or 0,
        cloud=offer.cloud or "",
        disk_gb=terms.disk_gb,
        image=terms.image,
        hourly_micro_usd=offer.hourly_micro_usd or 0,
        storage_hourly_micro_usd=offer.storage_hourly_micro_usd(terms.disk_gb) or 0,
        budget_micro_usd=terms.budget_micro_usd,
        created_at=now,
        expires_at=now + terms.duration,
    ), True


def rental_with_key(key: str) -> Instance | None:
    return Instance.objects.filter(key=key).first() if key else None


def _check_offer(offer: Offer) -> None:
    if offer.provider != RunPod.name:
        raise ProviderError(f"{offer.id} cannot be rented from here: only RunPod's offers can.")
    if not offer.in_stock:
        raise ProviderError(f"{offer.id} is not in stock.")
    if not offer.is_complete or not offer.gpu_count:
        raise ProviderError(f"{offer.id} has no complete quote, so no budget could be kept.")
    if (rented := rented_gpus()) + offer.gpu_count > settings.MAX_RENTED_GPUS:
        raise ProviderError(
            f"MAX_RENTED_GPUS is {settings.MAX_RENTED_GPUS}, with {rented} rented or being "
            "created: release an instance first."
        )


def create(
    instance: Instance,
    offer: Offer,
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    registry: str = "",
) -> None:
    """Creates the pod. The instance stays `CREATING` if neither the reply nor the list shows it."""
    launch = Launch(
        name=instance.name,
        offer=offer,
        image=instance.image,
        disk_gb=instance.disk_gb,
        command=command,
        env=env,
        registry=registry,
    )
    try:
        pod = runpod().create(launch)
    except OutcomeUnknownError:
        find_pod(instance)
    except ProviderError as error:
        close_intent(instance, str(error))
        raise
    else:
        record_pod(instance, pod)


def find_pod(instance: Instance, waits: Sequence[float] = LOOKUP_DELAYS_SECONDS) -> None:
    """Polls the list for the instance's pod, after a create call whose outcome is unknown."""
    for seconds in waits:
        sleep(seconds)
        with contextlib.suppress(ProviderError):
            if pod := pod_by_name(instance, runpod().machines()):
                record_pod(instance, pod)
                return


def pod_by_name(instance: Instance, pods: Iterable[Machine]) -> Machine | None:
    """The oldest (last listed) pod of this name. Names are random, so any others are copies."""
    return [None, *(pod for pod in pods if pod.name == instance.name)][-1]


@transaction.atomic
def record_pod(instance: Instance, pod: Machine) -> None:
    """Stores the pod's id and its billed rate, and reopens a closed instance whose pod lives."""
    row = Instance.objects.filter(pk=instance.pk, provider_id__in=["", pod.id])
    row.update(provider_id=pod.id, key_fingerprint=runpod().fingerprint)
    if pod.hourly_micro_usd:
        row.update(hourly_micro_usd=pod.hourly_micro_usd)
    row.filter(state=State.CREATING).update(state=State.ACTIVE)
    if pod.state != Lifecycle.GONE:
        row.filter(state__in=Instance.CLOSED).update(
            state=State.DELETING, gone_at=None, end_reason="Its pod showed up after its end."
        )
    instance.refresh_from_db()


def close_intent(instance: Instance, reason: str, *, is_certain: bool = True) -> None:
    """Marks the instance never created, freeing its key if certain. A late pod is found by name."""
    key = "" if is_certain else instance.key
    unconfirmed = Instance.objects.open().filter(pk=instance.pk, provider_id="")
    unconfirmed.update(state=State.NEVER_CREATED, key=key, end_reason=reason)
    instance.refresh_from_db()


def record_activity(instance: Instance, *, ready_at: datetime, busy_at: datetime | None) -> None:
    Instance.objects.filter(pk=instance.pk, ready_at=None).update(ready_at=ready_at)
    latest = max(filter(None, (busy_at, instance.busy_at)), default=None)
    _transition(instance, [State.ACTIVE, State.DRAINING], busy_at=latest)


def begin_drain(instance: Instance, until: datetime) -> None:
    _transition(instance, [State.ACTIVE, State.DRAINING], state=State.DRAINING, drain_until=until)


def end(instance: Instance, reason: str, waits: Sequence[float] = DELETE_DELAYS_SECONDS) -> None:
    """Deletes the pod and closes the instance, or raises. The watchdog then keeps trying."""
    running = [State.CREATING, State.ACTIVE, State.DRAINING]
    _transition(instance, running, state=State.DELETING, end_reason=reason)
    if instance.is_open and not instance.provider_id:
        find_pod(instance, waits)
    failure = ProviderError("RunPod has not shown whether it created the pod.")
    for seconds in waits:
        if instance.is_open and instance.provider_id:
            sleep(seconds)
            try:
                _delete(instance)
            except ProviderError as error:
                failure = error
    if instance.is_open:
        raise failure


def _delete(instance: Instance) -> None:
    failure = ProviderError("RunPod still shows the pod.")
    try:
        runpod().delete(instance.provider_id)
    except ProviderError as error:  # The delete may still have taken effect.
        failure = error
    if fetch_live_pod(instance):
        raise failure
    mark_gone(instance, "")


def fetch_live_pod(instance: Instance) -> Machine | None:
    """Reads the pod from RunPod. Returns None if it is gone."""
    client = runpod()
    pod = client.machine(instance.provider_id)
    if pod is None and client.fingerprint != instance.key_fingerprint:
        raise ProviderError(
            "This key has never seen the pod, which may be hidden rather than gone: restore the "
            f"old key, or look in RunPod's console and run `release {instance} --attest-gone`."
        )
    return pod if pod and pod.state != Lifecycle.GONE else None


def mark_gone(instance: Instance, reason: str) -> None:
    states = [state for state in State if state not in Instance.CLOSED]
    reason = reason or instance.end_reason
    _transition(instance, states, state=State.GONE, gone_at=timezone.now(), end_reason=reason)


def _transition(instance: Instance, states: Iterable[State], **changes: Any) -> None:
    Instance.objects.filter(pk=instance.pk, state__in=states).update(**changes)
    instance.refresh_from_db()
