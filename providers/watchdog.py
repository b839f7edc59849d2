"""Deletes our pods that should no longer run, and reports those that it must not touch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from providers import rentals
from providers.clients.runpod import RunPod
from providers.discovery import configured, runpod
from providers.errors import ProviderError
from providers.models import Finding, Instance, Patrol
from providers.offers import Lifecycle, Machine

logger = logging.getLogger(__name__)

# For this long, a pod that RunPod does not show may still be being created.
CREATE_GRACE = timedelta(minutes=10)
MISSED_AFTER = timedelta(minutes=3)

Kind, State = Finding.Kind, Instance.State


@dataclass(frozen=True, slots=True, kw_only=True)
class Activity:
    """When an instance's worker became ready and was last busy, as the caller reports it."""

    ready_at: datetime | None = None
    busy_at: datetime | None = None


def reason_to_end(instance: Instance, pod: Machine | None, now: datetime) -> str | None:
    """Why to delete the instance now, if at all. The limits apply even if `pod` is unreadable."""
    if instance.state == State.DELETING:
        return instance.end_reason
    if now >= instance.expires_at:
        return "Its time was up."
    if instance.spend_micro_usd(now) >= instance.budget_micro_usd:
        return "Its budget was spent."
    if instance.drain_until:
        return "It was released." if now >= instance.drain_until else None
    if pod and pod.state == Lifecycle.FAILED:
        return "RunPod reported that it had failed."
    if pod and _has_other_hardware(instance, pod):
        return "RunPod gave other hardware than was asked for."
    if instance.ready_at is None:
        is_late = (now - instance.created_at).total_seconds() >= settings.RENTAL_START_SECONDS
        return "Its worker never became ready." if is_late else None
    idle = now - max(instance.ready_at, instance.busy_at or instance.ready_at)
    return "It was idle too long." if idle.total_seconds() >= settings.RENTAL_IDLE_SECONDS else None


def _has_other_hardware(instance: Instance, pod: Machine) -> bool:
    is_same_gpu = pod.gpu_name in (None, instance.gpu_name)
    return not is_same_gpu or pod.gpu_count not in (None, instance.gpu_count)


def run(activity_of: Callable[[Instance], Activity]) -> list[Finding]:
    """Checks every open instance, even with renting switched off, which must not leak a pod."""
    started_at = timezone.now()
    if RunPod.name not in configured() and not Instance.objects.open().exists():
        return []
    try:
        # The list is read before the rows, so any pod of ours in it already has its intent.
        pods = runpod().machines()
        _match_pods(pods)
        is_listed = True
    except ProviderError as error:
        _report(Kind.UNREACHABLE, RunPod.name, f"The pods could not be listed. {error}")
        pods, is_listed = [], False
    alive = {pod.id for pod in pods if pod.state != Lifecycle.GONE}
    for instance in Instance.objects.open():
        try:
            if instance.provider_id:
                is_in_list = instance.provider_id in alive
                _check_instance(instance, activity_of(instance), is_in_list=is_in_list)
            elif is_listed:
                _give_up_if_overdue(instance, started_at)
        except ProviderError as error:
            _report(Kind.UNCONFIRMED, instance.name, f"{instance} may still be running. {error}")
    return list(Finding.objects.filter(last_seen_at__gte=started_at))


def record_scheduled_run() -> None:
    if RunPod.name in configured():
        fingerprint = runpod().fingerprint
        Patrol.objects.update_or_create(pk=fingerprint, defaults={"at": timezone.now()})


def watchdog_blocker() -> str | None:
    """Why not to rent: no watchdog ran lately with this API key. None if one did."""
    recent = Patrol.objects.filter(at__gte=timezone.now() - MISSED_AFTER)
    if RunPod.name in configured() and recent.filter(pk=runpod().fingerprint).exists():
        return None
    return (
        "No watchdog has run with this RUNPOD_API_KEY lately, so nothing would end the pod: start "
        "the service with that key, and give it a minute."
    )


def _match_pods(pods: Sequence[Machine]) -> None:
    """Matches listed pods to instances, and reports unknown pods that have our name prefix."""
    ids, names = {pod.id for pod in pods}, {pod.name for pod in pods if pod.name}
    ours = Instance.objects.filter(Q(provider_id__in=ids) | Q(provider_id="", name__in=names))
    known = set()
    for instance in ours:
        if not instance.provider_id and (pod := rentals.pod_by_name(instance, pods)):
            rentals.record_pod(instance, pod)
        elif not instance.is_open:
            _reopen_if_alive(instance)
        known.add(instance.provider_id)
    for pod in pods:
        has_our_prefix = (pod.name or "").startswith(rentals.NAME_PREFIX)
        if has_our_prefix and pod.id not in known and pod.state != Lifecycle.GONE:
            message = f"Pod {pod.id} is named {pod.name}, but this service did not rent it."
            _report(Kind.STRANGER, pod.id, f"{message} It is left running.")


def _reopen_if_alive(instance: Instance) -> None:
    """Reopens a closed instance if a direct read shows its pod. The list alone may be stale."""
    if pod := runpod().machine(instance.provider_id):
        rentals.record_pod(instance, pod)


def _give_up_if_overdue(instance: Instance, listed_at: datetime) -> None:
    if listed_at - instance.created_at < CREATE_GRACE:
        return
    if runpod().fingerprint != instance.key_fingerprint:
        raise ProviderError(
            "It was asked for with another key: restore that, or look in RunPod's console and "
            f"run `release {instance} --attest-gone`."
        )
    rentals.close_intent(instance, "No pod of its name ever showed up.", is_certain=False)
    if not instance.is_open:
        _report(Kind.NEVER_CREATED, instance.name, f"No pod showed up for {instance}.")


def _check_instance(instance: Instance, activity: Activity, *, is_in_list: bool) -> None:
    if activity.ready_at:
        rentals.record_activity(instance, ready_at=activity.ready_at, busy_at=activity.busy_at)
    try:
        pod = rentals.fetch_live_pod(instance)
    except ProviderError:
        if not _end_if_due(instance, None):
            raise
        return
    if pod:
        rentals.record_pod(instance, pod)
    # A 404 may also mean "inaccessible", so the list must agree.
    is_missing = not pod and not is_in_list
    if is_missing and instance.state == State.ACTIVE and not _is_in_create_grace(instance):
        rentals.mark_gone(instance, "It was deleted from elsewhere.")
        _report(Kind.VANISHED, instance.name, f"{instance} is gone: {instance.end_reason}")
    else:
        _end_if_due(instance, pod)


def _is_in_create_grace(instance: Instance) -> bool:
    return not instance.ready_at and timezone.now() - instance.created_at < CREATE_GRACE


def _end_if_due(instance: Instance, pod: Machine | None) -> bool:
    reason = reason_to_end(instance, pod, timezone.now())
    if reason is not None:
        rentals.end(instance, reason, waits=[0])
        _report(Kind.DELETED, instance.name, f"{instance} is deleted and confirmed gone. {reason}")
    return reason is not None


def _report(kind: Finding.Kind, subject: str, message: str) -> None:
    now = timezone.now()
    seen = {"message": message, "last_seen_at": now}
    earlier = Finding.objects.filter(kind=kind, subject=subject, message=message)
    if not earlier.filter(last_seen_at__gte=now - timedelta(hours=1)).exists():
        logger.warning("%s", message)
    Finding.objects.update_or_create(
        kind=kind, subject=subject, defaults=seen, create_defaults={**seen, "first_seen_at": now}
    )
