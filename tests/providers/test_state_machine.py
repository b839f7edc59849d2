"""Any order of rentals, releases, watchdog runs, faults and crashes, on real servers."""

import contextlib
from collections import Counter
from datetime import timedelta

from django.utils import timezone
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from billing.errors import DomainError
from inferenceflow.operations.renting import service
from inferenceflow.operations.renting.supervision import supervise
from providers.clients.base import Client
from providers.models import Instance
from providers.rentals import NAME_PREFIX
from scheduling.models import Host

ROUTES = [("POST", "/pods"), ("GET", "/pods"), ("GET", "/pods/*"), ("DELETE", "/pods/*")]
FAULTS = st.sampled_from([None, "lost reply", "5xx after", "5xx before", "refusal"])
# Before or after one of a step's first calls, its process dies or the watchdog cuts in.
INTERRUPTIONS = st.none() | st.tuples(st.integers(0, 9), st.sampled_from(["crash", "run_watchdog"]))


class Crash(BaseException):
    pass


class Rentals(RuleBasedStateMachine):
    def __init__(self, runpod, rent, wait, interruptions):
        super().__init__()
        self.runpod, self.rent, self.wait, self.interruptions = runpod, rent, wait, interruptions
        self.strangers = set()
        runpod.reset()
        runpod.page_size = 2
        Instance.objects.all().delete()
        Host.objects.all().delete()

    @contextlib.contextmanager
    def step(self, route, fault, interruption):
        if fault:
            reply = {"lost reply": "drop", "refusal": 429}.get(fault, 500)
            self.runpod.fail(*route, reply, after=fault in ("lost reply", "5xx after"))
        self.interruptions[:] = [None] * interruption[0] + [interruption[1]] if interruption else []
        with contextlib.suppress(Crash, DomainError):
            yield
        self.interruptions.clear()

    @rule(key=st.sampled_from("abcd"), fault=FAULTS, interruption=INTERRUPTIONS)
    def rent_one(self, key, fault, interruption):
        with self.step(("POST", "/pods"), fault, interruption):
            self.rent(key=key, image=key, duration=timedelta(hours=1))

    @precondition(lambda self: Instance.objects.exists())
    @rule(pick=st.integers(0, 3), fault=FAULTS, interruption=INTERRUPTIONS)
    def release_one(self, pick, fault, interruption):
        instances = list(Instance.objects.all())
        with self.step(("DELETE", "/pods/*"), fault, interruption):
            released = service.release(instances[pick % len(instances)])
            assert released.provider_id not in self.runpod.pods

    @rule(route=st.sampled_from(ROUTES[1:]), fault=FAULTS, interruption=INTERRUPTIONS)
    def run_watchdog(self, route, fault, interruption):
        with self.step(route, fault, interruption):
            supervise()

    @rule(route=st.sampled_from(ROUTES), times=st.integers(1, 20))
    def have_an_outage(self, route, times):
        self.runpod.fail(*route, 503, times=times)

    @rule()
    def freeze_the_list(self):
        self.runpod.freeze_list()

    @rule(minutes=st.sampled_from([1, 11, 61]))
    def let_time_pass(self, minutes):
        self.wait(minutes=minutes)

    @rule(copies_ours=st.booleans())
    def let_a_stranger_rent(self, copies_ours):
        known = Instance.objects.exclude(provider_id="").first()
        name = known.name if known and copies_ours else f"{NAME_PREFIX}{len(self.strangers):016x}"
        self.strangers.add(self.runpod.add_pod(name)["id"])

    @rule()
    def recover_and_patrol(self):
        self.runpod.faults.clear()
        self.runpod.stale_list = None
        supervise()
        for pod in self.our_pods():
            instance = Instance.objects.get(provider_id=pod["id"])
            assert instance.state in (Instance.State.ACTIVE, Instance.State.DRAINING)
            assert instance.ends_at > timezone.now()

    def our_pods(self):
        return [pod for pod in self.runpod.created if pod["id"] in self.runpod.pods]

    @invariant()
    def no_intent_or_key_has_two_pods(self):
        for field in ("name", "image"):  # Each key has an image of its own.
            assert set(Counter(pod[field] for pod in self.runpod.created).values()) <= {1}

    @invariant()
    def every_pod_of_ours_has_an_intent(self):
        names = set(Instance.objects.values_list("name", flat=True))
        assert {pod["name"] for pod in self.runpod.created} <= names

    @invariant()
    def no_stranger_was_touched(self):
        assert not {call.path.rpartition("/")[2] for call in self.runpod.writes} & self.strangers

    @invariant()
    def what_is_called_gone_is_gone(self):
        gone = Instance.objects.filter(state=Instance.State.GONE)
        assert not gone.filter(provider_id__in=self.runpod.pods).exists()

    def teardown(self):
        self.interruptions.clear()
        self.wait(minutes=61)
        self.recover_and_patrol()
        assert set(self.runpod.pods) == self.strangers
        assert not Instance.objects.open().exists()
        assert not Host.objects.exists()


def test_no_pod_is_duplicated_leaked_or_wrongly_deleted(runpod, rent, wait, settings, monkeypatch):
    settings.MAX_RENTED_GPUS = 3
    send, interruptions = Client._send, []

    def interrupt():
        kind = interruptions.pop(0) if interruptions else None
        if kind == "crash":
            raise Crash
        if kind == "run_watchdog":
            supervise()

    def send_between_interruptions(*arguments, **request):
        interrupt()
        try:
            return send(*arguments, **request)
        finally:
            interrupt()

    monkeypatch.setattr(Client, "_send", send_between_interruptions)
    run_state_machine_as_test(
        lambda: Rentals(runpod, rent, wait, interruptions),
        settings=hypothesis_settings(max_examples=40, stateful_step_count=25),
    )
