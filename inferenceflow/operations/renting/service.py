"""Rents an instance for a served model, and releases it."""

import contextlib
import ipaddress
import os
from collections.abc import Sequence
from datetime import datetime, timedelta
from time import sleep
from urllib.parse import urlsplit

from django.conf import settings
from django.utils import timezone

from billing.errors import DomainError, NotFoundError
from inferenceflow.operations.renting.supervision import revoke_ended_hosts, worker_of
from providers import rentals
from providers.clients.base import is_loopback
from providers.clients.runpod import RunPod
from providers.discovery import runpod
from providers.errors import ProviderError
from providers.models import Instance
from providers.offers import Offer
from providers.watchdog import watchdog_blocker
from scheduling.catalog.sources import is_folder
from scheduling.fleet import draining
from scheduling.fleet.hosts import issue_host
from scheduling.fleet.workers import ready_workers
from scheduling.models import ServedModel, Worker
from scheduling.policy.durations import format_duration

DEFAULT_DISK_GB = 80
DEFAULT_DRAIN = timedelta(minutes=5)
_POLL_SECONDS = 0.25


def rent(
    *,
    offer_id: str,
    model: ServedModel,
    image: str,
    duration: timedelta,
    budget_micro_usd: int,
    disk_gb: int = DEFAULT_DISK_GB,
    key: str = "",
    name: str = "",
    worker_arguments: Sequence[str] = (),
    share_hf_token: bool = False,
    registry: str = "",
) -> Instance:
    """Rent an offer, idempotently by `key`. If RunPod's reply is unclear, it stays `CREATING`."""
    terms = rentals.Terms(
        model_name=model.name,
        image=image,
        disk_gb=disk_gb,
        duration=duration,
        budget_micro_usd=budget_micro_usd,
        key=key,
        name=name,
    )
    try:
        rentals.check_terms(terms)
        if earlier := rentals.rental_with_key(key):
            return earlier
        check_real_rental(model)
        env = _hub_token() if share_hf_token else {}
        offer = _live_offer(offer_id)
        instance, is_new = rentals.store_intent(offer, terms)
        if is_new:
            try:
                env["WORKER_REDIS_URL"] = _issue_host(instance, model)
                command = _command(instance, model, worker_arguments)
                rentals.create(instance, offer, command, env, registry=registry)
            finally:
                revoke_ended_hosts()
    except ProviderError as error:
        raise DomainError(str(error)) from None
    return instance


def wait_until_ready(instance: Instance, timeout: timedelta) -> Worker:
    until = timezone.now() + timeout
    named = {"name": instance.name, "served_model__name": instance.model_name}
    while not (worker := ready_workers().filter(**named).first()):
        instance.refresh_from_db()
        if instance.state not in (Instance.State.CREATING, Instance.State.ACTIVE):
            raise DomainError(f"{instance} ended before it was ready. {instance.end_reason}")
        if timezone.now() >= until:
            raise DomainError(
                f"The worker of {instance} was not ready within {format_duration(timeout)}, and "
                "the instance is still rented: read the pod's log in RunPod's console."
            )
        sleep(_POLL_SECONDS)
    instance.refresh_from_db()
    return worker


def release(instance: Instance, *, drain: timedelta = DEFAULT_DRAIN) -> Instance:
    """Drain the instance's worker, then delete it. Unfinished requests run again elsewhere."""
    until = min(timezone.now() + drain, instance.ends_at)
    rentals.begin_drain(instance, until)
    if instance.state == Instance.State.DRAINING:
        _drain(instance, until)
    try:
        rentals.end(instance, "It was released.")
    except ProviderError as error:
        raise DomainError(
            f"{instance} may still be running, and the watchdog will go on trying. {error}"
        ) from None
    finally:
        revoke_ended_hosts()
    return instance


def attest_gone(instance: Instance) -> None:
    """Mark an instance gone on the operator's word, as when a new API key cannot see its pod."""
    with contextlib.suppress(ProviderError):
        if instance.provider_id and rentals.fetch_live_pod(instance):
            raise DomainError(f"RunPod still shows {instance}: release it without --attest-gone.")
    rentals.mark_gone(instance, "An operator attested that it is gone.")
    revoke_ended_hosts()


def redis_blocker() -> str | None:
    """The reason that a pod on the internet cannot safely use the workers' Redis, if any."""
    url = urlsplit(settings.HOST_REDIS_URL or settings.WORKER_REDIS_URL)
    if _is_local(url.hostname or ""):
        return "The workers' Redis is local: set HOST_REDIS_URL to an address that a pod can reach."
    if url.scheme != "rediss":
        return "The workers' Redis has no TLS: give pods a rediss:// address in HOST_REDIS_URL."
    return None


def is_rehearsal() -> bool:
    """Whether RUNPOD_API_URL points at a fake RunPod on this machine."""
    return is_loopback(urlsplit(settings.RUNPOD_API_URL).hostname or "")


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal", ".lan"))


def check_real_rental(model: ServedModel) -> None:
    if is_rehearsal():
        return
    if blocker := redis_blocker() or watchdog_blocker():
        raise DomainError(blocker)
    if is_folder(model.current_revision.repository):
        raise DomainError(f"{model} is a folder on this machine, which a pod cannot download.")


def _hub_token() -> dict[str, str]:
    if not (token := os.environ.get("HF_TOKEN")):
        raise DomainError("There is no Hugging Face token to share: set HF_TOKEN.")
    return {"HF_TOKEN": token}


def _live_offer(offer_id: str) -> Offer:
    if not offer_id.startswith(f"{RunPod.name}:"):
        raise DomainError(
            f"{offer_id!r:.100} cannot be rented from here: only offers that begin with `runpod:` "
            "can, since Vast.ai and Lambda are read-only."
        )
    if offer := next((offer for offer in runpod().offers() if offer.id == offer_id), None):
        return offer
    raise NotFoundError(f"RunPod has no offer {offer_id!r:.100}: see `inferenceflow offers`.")


def _issue_host(instance: Instance, model: ServedModel) -> str:
    try:
        return issue_host(instance.name, model)
    except DomainError:
        rentals.close_intent(instance, "Its Redis user could not be made.")
        raise


def _command(instance: Instance, model: ServedModel, arguments: Sequence[str]) -> list[str]:
    identity = ["--model", model.name, "--name", instance.name]
    revision = ["--revision", model.current_revision.revision]
    return ["inferenceflow", "worker", *identity, *revision, *arguments]


def _drain(instance: Instance, until: datetime) -> None:
    if not (worker := worker_of(instance)):
        return
    draining.drain([worker])
    while worker.leases.exists() and timezone.now() < until:
        sleep(_POLL_SECONDS)
