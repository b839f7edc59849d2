import pytest

from billing.pricing import Price, Tokens
from experiments.economics import Economics, Fees, Work, cost_of_time
from experiments.records.recording import Recording, Sample, Timing
from experiments.runs.figures import measure


def timing(control, engine, worker="w1", generation=1):
    started, finished = engine
    return Timing(1, worker, generation, 30, 10, *control, started, started, finished)


def sample(**gauges):
    return Sample(worker="w1", generation=1, window=1, ended=0, seconds=60, slots=4, **gauges)


def test_idle_and_overlap_come_from_the_workers_own_clock():
    timings = [
        timing((1000, 1005), (50, 54)),
        timing((1000, 1007), (52, 56)),
        timing((1007, 1010), (57, 58)),
    ]
    figures = measure(Recording(sittings=[999], timings=timings), workers=1)

    assert (figures.seconds, figures.output_tokens_per_second) == (10, 3)
    assert (figures.idle_share, figures.overlap_share) == pytest.approx((0.3, 0.2))
    assert (figures.mean_in_engine, figures.most_in_engine) == (0.9, 2)
    assert (figures.engine_seconds_p50, figures.answered_after_seconds_p50) == (4, 7)
    assert figures.answered_after_seconds_p95 == 10


def test_requests_back_to_back_do_not_overlap():
    timings = [timing((0, 1), (0, 1)), timing((0, 2), (1, 2))]
    assert measure(Recording(sittings=[0], timings=timings), workers=1).most_in_engine == 1


def test_no_figure_spans_a_restart_or_an_interruption():
    timings = [
        timing((1000, 1002), (5, 7)),
        timing((1100, 1102), (6, 8), generation=2),  # Its clock began anew.
        timing((5000, 5002), (3906, 3908), generation=2),
    ]
    figures = measure(Recording(sittings=[999, 4999], timings=timings), workers=1)

    assert [(w.sitting, w.generation) for w in figures.windows] == [(1, 1), (1, 2), (2, 2)]
    assert (figures.seconds, figures.idle_share, figures.overlap_share) == (6, 0, 0)
    assert figures.answered_after_seconds_p95 == 6


def test_a_worker_that_runs_out_of_work_early_is_idle():
    timings = [timing((0, 10), (0, 10)), timing((0, 5), (0, 5), worker="w2")]
    figures = measure(Recording(sittings=[0], timings=timings), workers=2)
    assert (figures.seconds, figures.idle_share, figures.overlap_share) == (10, 0.25, 0)


def test_a_gauge_is_weighed_by_busy_time_and_a_missing_one_stays_missing():
    samples = [
        sample(busy_seconds=1, gpu_utilization=0.2),
        sample(busy_seconds=3, gpu_utilization=1.0),
        sample(busy_seconds=9),
    ]
    recording = Recording(sittings=[0], timings=[timing((0, 1), (0, 1))], samples=samples)
    figures = measure(recording, workers=1)

    assert figures.gpu_utilization == pytest.approx(0.8)
    assert (figures.gpu_power_watts, figures.preemptions, figures.most_kv_usage) == (None,) * 3


def test_economics_count_the_whole_paid_time():
    # Half an hour of work in two paid hours, at 0.40 USD an hour.
    work = Work(tokens=Tokens(8_000_000, 2_000_000), working_seconds=1800, paid_seconds=7200)
    fees = Fees(compute=cost_of_time(400_000, 7200), storage=150_000, ancillary=50_000)
    tiers = {"1h": Price(100_000, 400_000), "24h": Price(50_000, 200_000), "free": Price(0, 0)}
    result = Economics.of(work, fees.known_total, tiers, reference=Price(250_000, 1_000_000))

    assert result.cost_micro_usd == 1_000_000
    assert result.micro_usd_per_million_tokens == 100_000
    assert result.micro_usd_per_million_output_tokens == 500_000
    assert result.micro_usd_per_million_tokens_if_never_idle == 25_000
    assert [margin.margin_micro_usd for margin in result.tiers.values()] == [
        600_000,
        -200_000,
        -1_000_000,
    ]
    assert [m.break_even_utilisation for m in result.tiers.values()] == [0.15625, 0.3125, None]
    assert (result.saving.saving_micro_usd, result.saving.saving_share) == (3_000_000, 0.75)
