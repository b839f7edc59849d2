"""The guard's rounds. Once it has seen the pod, no failure of RunPod or of the disk stops it."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from time import sleep

import msgspec

from providers.clients.runpod import DISK_MICRO_USD_PER_GB_MONTH, RunPod
from providers.errors import ProviderError
from providers.guard.state import Store, Watch
from providers.offers import HOURS_A_MONTH, Lifecycle, Machine

_RETRY_SECONDS = 5


class HiddenPodError(Exception):
    """Unlike a failure of RunPod, waiting does not mend it."""


def first_sight(client: RunPod, pod_id: str) -> Watch:
    pod = client.machine(pod_id)
    if pod is None or pod.state == Lifecycle.GONE:
        raise ProviderError(f"RunPod shows this key no pod {pod_id}: check the id and the key.")
    now = datetime.now(UTC)
    return Watch(
        pod_id=pod_id,
        key_fingerprint=client.fingerprint,
        created_at=min(pod.created_at or now, now),
        hourly_micro_usd=_all_in_hourly(pod),
    )


def _all_in_hourly(pod: Machine) -> int | None:
    disk = round((pod.disk_gb or 0) * DISK_MICRO_USD_PER_GB_MONTH / HOURS_A_MONTH)
    return pod.hourly_micro_usd and pod.hourly_micro_usd + disk


class Guard:
    def __init__(
        self, client: RunPod, store: Store, watch: Watch, say: Callable[[str], None]
    ) -> None:
        self._client, self._store, self._watch, self._say = client, store, watch, say
        self._said: set[str] = set()

    def run(self, poll_seconds: float) -> None:
        """Returns only when a fresh read has shown the pod gone."""
        while not self.round():
            left = (self._watch.ends_at - datetime.now(UTC)).total_seconds()
            sleep(min(poll_seconds, left if left > 0 else _RETRY_SECONDS))

    def round(self) -> bool:
        if datetime.now(UTC) >= self._watch.ends_at:
            limit = (
                "time is up" if self._watch.ends_at == self._watch.deadline else "budget is spent"
            )
            self._say_once(f"Its {limit}: deleting the pod.")
            with self._surviving():
                self._client.delete(self._watch.pod_id)
        with self._surviving():
            return self._is_gone()
        return False

    def _is_gone(self) -> bool:
        pod = self._client.machine(self._watch.pod_id)
        if pod:
            self._remember(pod)
            return pod.state == Lifecycle.GONE
        if self._client.fingerprint != self._watch.key_fingerprint:
            raise HiddenPodError(
                "This key has never seen the pod, which may be hidden rather than gone: start the "
                "guard with its earlier key, or look in RunPod's console."
            )
        # Nothing looks again after the guard exits, so one 404 is not enough.
        listed = (pod for pod in self._client.machines() if pod.id == self._watch.pod_id)
        return all(pod.state == Lifecycle.GONE for pod in listed)

    def _remember(self, pod: Machine) -> None:
        watch, before = self._watch, msgspec.structs.astuple(self._watch)
        watch.key_fingerprint = self._client.fingerprint
        rates = filter(None, (watch.hourly_micro_usd, _all_in_hourly(pod)))
        watch.hourly_micro_usd = max(rates, default=None)
        if msgspec.structs.astuple(watch) != before:
            with self._surviving():
                self._store.save(watch)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (ProviderError, OSError) as error:
            self._say_once(f"{str(error).rstrip('.')}. The guard goes on.")

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(line)
