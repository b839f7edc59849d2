import io
import json
import random
from dataclasses import replace

import pytest
import simpy
from django.core.management import CommandError, call_command

from experiments.simulation import comparison
from experiments.simulation.engine import SMALL_GPU, Engine, SimRequest
from experiments.simulation.families import FAMILIES
from experiments.simulation.service import Policy, Service
from experiments.simulation.traces import TracedRequest, read_trace
from experiments.simulation.workload import (
    TRACE_FLEET,
    OfferedJob,
    OfferedLoad,
    offer,
    true_capacity,
)
from scheduling.policy.priorities import URGENCY_SECONDS


def made_up_trace(count):
    draw = random.Random(0)
    return [TracedRequest(n, draw.randrange(1, 2000), draw.randrange(1, 200)) for n in range(count)]


def as_csv(trace):
    rows = (
        f"2030-01-01 {r.at // 3600:02}:{r.at // 60 % 60:02}:{r.at % 60:02}.1234567" for r in trace
    )
    lines = (f"{at},{r.input},{r.output}" for at, r in zip(rows, trace, strict=True))
    return "\r\n".join(["\ufeffTIMESTAMP,ContextTokens,GeneratedTokens", *lines])


def as_json_lines(trace):
    rows = (
        {"timestamp": r.at * 1000, "input_length": r.input, "output_length": r.output}
        for r in trace
    )
    return "\n".join(map(json.dumps, rows))


def test_both_formats_give_the_same_seeded_figures_and_a_plot(tmp_path):
    def simulate(text, seed):
        (tmp_path / "trace").write_text(text)
        out = io.StringIO()
        options = ["--json", "--load=1.5", f"--seed={seed}", f"--plot={tmp_path / 'plot.png'}"]
        call_command("simulate", tmp_path / "trace", *options, stdout=out)
        return json.loads(out.getvalue())

    trace = made_up_trace(600)
    figures = simulate(as_csv(trace), 1)

    assert figures == simulate(as_json_lines(trace), 1) != simulate(as_csv(trace), 2)
    assert {"strict_met", "accepted_vs_clairvoyant", "on_time", "on_time_fifo"} <= figures.keys()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "Line 2"),
        ('{"timestamp": 1}', "Line 1"),
        ("", "0 requests"),
        pytest.param("a,b\n1," + "2" * 200_000, "Line 2", id="long cell"),
        pytest.param('{"a": ' + "[" * 200_000, "Line 1", id="nesting"),
        pytest.param(as_json_lines([TracedRequest(0, 10**400, 1)]), "Line 1", id="huge length"),
    ],
)
def test_what_is_not_a_trace_is_refused(tmp_path, text, cause):
    (tmp_path / "trace").write_text(text)

    with pytest.raises(CommandError, match=cause):
        call_command("simulate", tmp_path / "trace")


def test_a_trace_is_read_in_order_of_time(tmp_path):
    trace = made_up_trace(60)
    (tmp_path / "trace").write_text(as_json_lines(trace[::-1]))

    assert read_trace(tmp_path / "trace") == trace


def test_a_json_line_may_be_longer_than_a_csv_cell(tmp_path):
    trace = made_up_trace(60)
    (tmp_path / "trace").write_text(f'{{"note": "{"x" * 200_000}", ' + as_json_lines(trace)[1:])

    assert read_trace(tmp_path / "trace") == trace


def test_one_distant_time_does_not_make_the_whole_run_a_warm_up():
    jobs = offer([*made_up_trace(599), TracedRequest(10**9, 1, 1)], load=1, seed=0).jobs

    assert sum(job.scored for job in jobs) >= len(jobs) / 2


def test_under_overload_promises_hold_and_fifo_does_worse():
    figures = comparison.compare(made_up_trace(4000), load=1.5, seeds=range(1)).figures()

    assert (figures["strict_late"], figures["strict_accepted"] > 5) == (0, True)
    assert figures["on_time"] > 1.5 * figures["on_time_fifo"]


def test_every_request_runs_once_though_a_worker_is_lost():
    workload = offer(made_up_trace(1000), load=1.5, seed=0)

    runs = Service(replace(workload, lose_worker_at=10), Policy.INFERENCEFLOW, seed=0).run()

    assert all(sorted(run.answers) == sorted(run.job.requests) for run in runs)
    assert sum(len(run.answers) for run in runs) == 1000


def test_the_gap_between_backlogged_tenants_stays_within_their_bounded_urgency():
    trace = [request._replace(input=10 * request.input) for request in made_up_trace(4000)]

    figures = comparison.fairness(trace, seeds=range(1))

    bound = (
        URGENCY_SECONDS / true_capacity(TRACE_FLEET).input + 2 * 4 * 32 * 10_000
    )  # And two budgets.
    assert figures.pop("weighted_tokens_each") > 3 * bound
    assert max(figures.values()) < bound


def test_without_a_trace_the_families_run_and_the_worst_is_named():
    out = io.StringIO()

    call_command("simulate", "--family=code", "--family=slow_worker", "--json", stdout=out)

    figures = json.loads(out.getvalue())
    families = figures["families"]
    assert (
        figures["strict_accepted"]
        == sum(each["strict_accepted"] for each in families.values())
        > 20
    )
    assert figures["worst_family"]["name"] in families.keys() == {"code", "slow_worker"}
    assert (figures["strict_late"], "held_out" in figures) == (0, False)
    assert 0 <= figures["protection_cost"] < 0.05
    assert figures["finish_by_held"] > 0.8


def test_without_protection_the_same_admission_breaks_a_promise(monkeypatch):
    """Its one answer runs to the limit, while another tenant sends nothing but long prompts."""

    def is_kept():
        flood = [SimRequest(0, 15_000, 1)] * 800
        history = [SimRequest(1, 10, 10)] * 200
        common = {"strict": False, "scored": True, "deadline": 10**6}
        jobs = [
            OfferedJob(id=1, tenant_id=1, arrival=0, requests=history, **common),
            OfferedJob(
                id=2,
                tenant_id=1,
                arrival=20,
                deadline=45,
                strict=True,
                scored=True,
                requests=[SimRequest(2, 10, 2000)],
            ),
            OfferedJob(id=0, tenant_id=0, arrival=21, requests=flood, **common),
        ]
        runs = Service(OfferedLoad(jobs, 2000, [SMALL_GPU]), Policy.INFERENCEFLOW, seed=0).run()
        assert runs[1].promised
        return runs[1].on_time

    assert is_kept()
    monkeypatch.setattr("scheduling.policy.dispatch.protect", lambda *_: {})
    assert not is_kept()


@pytest.mark.parametrize(("kv_tokens", "waves"), [(4400, 1), (2200, 2)])
def test_the_kv_cache_limits_the_batch(kv_tokens, waves):
    env = simpy.Environment()
    engine = Engine(env, SMALL_GPU._replace(kv_tokens=kv_tokens))
    for _ in range(4):
        engine.take(SimRequest(0, 1000, 100), 0)

    env.run()

    assert env.now == pytest.approx(4000 / 15_000 + 400 * 0.0004 + waves * 100 * 0.008)


def test_a_family_is_the_same_for_a_seed_and_half_are_held_out():
    family = FAMILIES["classify"]

    assert (
        family.offer(load=1, seed=1) == family.offer(load=1, seed=1) != family.offer(load=1, seed=2)
    )
    assert 2 * sum(each.held_out for each in FAMILIES.values()) == len(FAMILIES) >= 12
