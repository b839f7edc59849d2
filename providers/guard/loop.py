"""The guard's polling loop. Once it has seen the pod, no RunPod or disk error stops it."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from time import sleep

import msgspec

from providers.clients.runpod import DISK_MICRO_USD_PER_GB_MONTH, RunPod
from providers.errors import ProviderError
from providers.guard.state import GuardState, StateFile
from providers.offers import HOURS_PER_MONTH, Lifecycle, Machine

_RETRY_SECONDS = 5


class HiddenPodError(Exception):
    """The API key cannot see the pod. Unlike a RunPod outage, waiting does not fix this."""


def initial_state(client: RunPod, pod_id: str) -> GuardState:
    pod = client.machine(pod_id)
    if pod is None or pod.state == Lifecycle.GONE:
        raise ProviderError(f"RunPod shows this key no pod {pod_id}: check the id and the key.")
    now = datetime.now(UTC)
    return GuardState(
        pod_id=pod_id,
        key_fingerprint=client.fingerprint,
        created_at=min(pod.created_at or now, now),
        hourly_micro_usd=_all_in_hourly(pod),
    )


def _all_in_hourly(pod: Machine) -> int | None:
    disk = round((pod.disk_gb or 0) * DISK_MICRO_USD_PER_GB_MONTH / HOURS_PER_MONTH)
    return pod.hourly_micro_usd and pod.hourly_micro_usd + disk


class Guard:
    def __init__(
        self, client: RunPod, state_file: StateFile, state: GuardState, log: Callable[[str], None]
    ) -> None:
        self._client, self._file, self._state, self._log = client, state_file, state, log
        self._logged: set[str] = set()

    def run(self, poll_seconds: float) -> None:
        """Polls until a fresh read shows that the pod is gone."""
        while not self.poll():
            left = (self._state.ends_at - datetime.now(UTC)).total_seconds()
            sleep(min(poll_seconds, left if left > 0 else _RETRY_SECONDS))

    def poll(self) -> bool:
        """Deletes the pod if a limit is reached. Returns whether the pod is gone."""
        if datetime.now(UTC) >= self._state.ends_at:
            is_time = self._state.ends_at == self._state.deadline
            limit = "time is up" if is_time else "budget is spent"
            self._log_once(f"Its {limit}: deleting the pod.")
            with self._tolerating_errors():
                self._client.delete(self._state.pod_id)
        with self._tolerating_errors():
            return self._is_gone()
        return False

    def _is_gone(self) -> bool:
        pod = self._client.machine(self._state.pod_id)
        if pod:
            self._update_state(pod)
            return pod.state == Lifecycle.GONE
        if self._client.fingerprint != self._state.key_fingerprint:
            raise HiddenPodError(
                "This key has never seen the pod, which may be hidden rather than gone: start the "
                "guard with its earlier key, or look in RunPod's console."
            )
        # Nothing checks again after the guard exits, so one 404 is not enough.
        listed = (pod for pod in self._client.machines() if pod.id == self._state.pod_id)
        return all(pod.state == Lifecycle.GONE for pod in listed)

    def _update_state(self, pod: Machine) -> None:
        state, before = self._state, msgspec.structs.astuple(self._state)
        state.key_fingerprint = self._client.fingerprint
        rates = filter(None, (state.hourly_micro_usd, _all_in_hourly(pod)))
        state.hourly_micro_usd = max(rates, default=None)
        if msgspec.structs.astuple(state) != before:
            with self._tolerating_errors():
                self._file.save(state)

    @contextlib.contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except (ProviderError, OSError) as error:
            self._log_once(f"{str(error).rstrip('.')}. The guard goes on.")

    def _log_once(self, line: str) -> None:
        if line not in self._logged:
            self._logged.add(line)
            self._log(line)
