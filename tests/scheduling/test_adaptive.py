from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.policy.adaptive_slots import AdaptiveSlots, Reading, SlotState

START = datetime(2030, 1, 1, tzinfo=UTC)
POLICY = AdaptiveSlots(initial=16, ceiling=64)


def at(seconds):
    return START + timedelta(seconds=seconds)


def reading(second=0, *, running, kv, waiting=0, preempted=False, choices=1):
    return Reading(
        measured_at=at(second),
        in_flight=running + waiting,
        running=running * choices,
        waiting=waiting * choices,
        kv_usage=kv,
        preempted=preempted,
    )


def drive(fitting, *, state=None, choices=1):
    """The slots, each second, of a backlogged engine whose cache holds so many requests."""
    state, in_flight, seen = state or SlotState(limit=16), 0, []
    for second in range(40):
        in_flight = max(state.slots, in_flight - 2)
        running = min(in_flight, fitting)
        now = reading(
            second,
            running=running,
            waiting=in_flight - running,
            kv=running / fitting,
            preempted=in_flight > fitting,
            choices=choices,
        )
        state = POLICY.decide(state, now, at(second))
        seen.append(state.slots)
    return seen


def test_with_a_large_cache_slots_rise_in_equal_steps_to_the_ceiling():
    assert drive(1000)[:4] == [32, 48, 64, 64]


@pytest.mark.parametrize("choices", [1, 4])
@pytest.mark.parametrize(("fitting", "settled"), [(10, 11), (40, 38)])
def test_slots_settle_at_about_what_the_cache_holds(fitting, settled, choices):
    assert set(drive(fitting, choices=choices)[10:]) == {settled}


def test_slots_recover_when_the_requests_get_shorter():
    assert drive(1000, state=SlotState(limit=1))[3] == 64


@pytest.mark.parametrize("engine", [{"running": 0}, {"running": 8}, {"running": 8, "waiting": 8}])
def test_slots_that_are_not_running_do_not_rise(engine):
    assert POLICY.decide(None, reading(kv=0.1, **engine), START).slots == 16


def test_requests_that_the_engine_has_not_counted_yet_say_nothing_of_the_cache():
    first_step = replace(reading(running=2, kv=0.2), in_flight=16)

    assert POLICY.decide(None, first_step, START).slots == 16


def test_a_full_cache_pauses_and_the_pause_ends_by_itself():
    paused = POLICY.decide(None, reading(running=10, waiting=6, kv=0.99), START)
    assert paused.slots == 0

    assert POLICY.decide(paused, reading(1, running=9, kv=0.9), at(1)).slots == 11
    assert POLICY.decide(paused, reading(1, running=0, kv=1), at(1)).slots == 11


def test_a_full_cache_with_too_short_a_queue_to_outlast_a_pause_only_lowers_the_slots():
    assert POLICY.decide(None, reading(running=10, waiting=4, kv=1), START).slots == 11


def test_nothing_changes_during_a_cooldown():
    fallen = POLICY.decide(None, reading(running=10, kv=0.95, preempted=True), START)

    def limits(**engine):
        return [POLICY.decide(fallen, reading(s, **engine), at(s)).limit for s in (2, 4)]

    assert limits(running=9, kv=0.95, preempted=True) == [11, 10]
    assert limits(running=11, kv=0.1) == [11, 27]


@pytest.mark.parametrize("state", [SlotState(limit=64), SlotState(limit=2, paused=True)])
@pytest.mark.parametrize("telemetry", [None, reading(running=60, kv=1)])
def test_stale_or_missing_telemetry_means_the_initial_slots(state, telemetry):
    assert POLICY.decide(state, telemetry, at(21)).slots == 16


counts = st.integers(0, 2**31)
readings = st.builds(
    reading, running=counts, waiting=counts, kv=st.floats(0, 1), preempted=st.booleans()
)


@given(st.lists(readings, max_size=20))
def test_whatever_was_reported_the_ceiling_holds_and_an_idle_worker_has_slots(history):
    state = None
    for each in history:
        state = POLICY.decide(state, each, START - timedelta(seconds=5))
        assert 0 <= state.slots <= 64

    assert POLICY.decide(state, reading(running=0, kv=0), START).slots >= 1
