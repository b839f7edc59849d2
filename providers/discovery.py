"""Queries every configured provider in parallel. One failure does not hide the others' results."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from django.conf import settings

from providers.clients.base import Client
from providers.clients.lambda_cloud import Lambda
from providers.clients.runpod import RunPod
from providers.clients.vast import Vast
from providers.errors import ProviderError
from providers.offers import Machine, Offer

NO_KEYS = "No provider has a key: set RUNPOD_API_KEY, VAST_API_KEY or LAMBDA_API_KEY."

_CLIENTS: tuple[type[Client], ...] = (RunPod, Vast, Lambda)
_Found = TypeVar("_Found")
_Client = TypeVar("_Client", bound=Client)


@dataclass(frozen=True, slots=True)
class Discovery(Generic[_Found]):
    found: list[_Found] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # The error message, by provider.


def configured() -> list[str]:
    return [kind.name for kind in _CLIENTS if _setting(kind, "KEY")]


def runpod() -> RunPod:
    if RunPod.name not in configured():
        raise ProviderError("RunPod has no key: set RUNPOD_API_KEY.")
    return _connect(RunPod)


def discover_offers(only: str | None = None) -> Discovery[Offer]:
    return _discover(lambda client: client.offers(), only)


def discover_machines(only: str | None = None) -> Discovery[Machine]:
    return _discover(lambda client: client.machines(), only)


def _discover(read: Callable[[Client], list[_Found]], only: str | None) -> Discovery[_Found]:
    kinds = [kind for kind in _CLIENTS if kind.name in configured() and only in (None, kind.name)]
    with ThreadPoolExecutor() as pool:
        replies = {kind.name: pool.submit(read, _connect(kind)) for kind in kinds}
    discovery: Discovery[_Found] = Discovery()
    for provider, reply in replies.items():
        try:
            discovery.found.extend(reply.result())
        except ProviderError as error:
            discovery.failures[provider] = str(error)
    return discovery


def _connect(kind: type[_Client]) -> _Client:
    url, key = _setting(kind, "URL"), _setting(kind, "KEY")
    return kind(url, key, timeout_seconds=settings.PROVIDER_TIMEOUT_SECONDS)


def _setting(kind: type[Client], name: str) -> str:
    return str(getattr(settings, f"{kind.name.upper()}_API_{name}")).strip()
