"""The throttle and the reading of metrics, on a modelled server in simulated time."""

import statistics
from datetime import UTC, datetime

import pytest

from workers.engines.server.hours import Hours
from workers.engines.server.metrics import Load, Traffic, parse_load
from workers.engines.server.throttle import Throttle

TICK, POLL_TICKS = 0.05, 5


class Model:
    """A batching server. A step's time grows by `cost` of a lone step for each further request."""

    def __init__(self, cost, *, room=1000, metrics="all", slowdown=1.3):
        self.cost, self.room, self.metrics = cost, room, metrics
        self.throttle, self.traffic = Throttle(64, slowdown), Traffic()
        self.step, self.ticks = 0.02, 0
        self.requests = []  # Each is [is ours, sent at, tokens left].
        self.finished = self.tokens = self.token_seconds = 0

    def run(self, seconds, live=0):
        """Returns the 95th percentile of the live clients' latency, and our mean in flight."""
        latencies, ours = [], []
        for _ in range(round(seconds / TICK)):
            self.ticks += 1
            now = self.ticks * TICK
            while self._count(False) < live:
                self.requests.append([False, now, 50])
            while self._count(True) < self.throttle.limit:
                self.requests.append([True, now, 60 + self.ticks * 7 % 80])
                self.traffic.begin(1)
            latencies += self._advance(now)
            if not self.ticks % POLL_TICKS:
                self._poll(now)
            ours.append(self._count(True))
        p95 = statistics.quantiles(latencies, n=20)[-1] if live else None
        return p95, statistics.mean(ours)

    def alone(self, live):
        return 50 * self.step * (1 + self.cost * (live - 1))

    def _count(self, is_ours):
        return sum(request[0] == is_ours for request in self.requests)

    def _advance(self, now):
        running, latencies = self.requests[: self.room], []
        gained = TICK / (self.step * (1 + self.cost * (len(running) - 1))) if running else 0
        self.tokens += gained * len(running)
        self.token_seconds += TICK * len(running)
        for request in running:
            request[2] -= gained
            if request[2] > 0:
                continue
            is_ours, sent_at, _ = request
            if is_ours:
                tokens = 60 + round(sent_at / TICK) * 7 % 80
                self.throttle.on_answer(sent_at, now, tokens=tokens, concurrency=self._count(True))
                self.traffic.end(1, was_run=True, now=now)
            else:
                latencies.append(now + TICK - sent_at)
            self.requests = [each for each in self.requests if each is not request]
            self.finished += 1
        return latencies

    def _poll(self, now):
        running = min(len(self.requests), self.room)
        fields = {"running": running, "waiting": len(self.requests) - running}
        if self.metrics == "all":
            fields |= {n: getattr(self, n) for n in ("finished", "tokens", "token_seconds")}
        load = Load(**fields) if self.metrics else None
        others = bool(load) and self.traffic.shows_others(load, now)
        self.throttle.on_metrics(load, now, others=others, ours=self._count(True))
        while self.throttle.is_shared and self._count(True) > self.throttle.limit:
            del self.requests[max(n for n, each in enumerate(self.requests) if each[0])]
            self.traffic.end(1, was_run=None, now=now)


@pytest.mark.parametrize("live", [1, 8])
@pytest.mark.parametrize("cost", [0.005, 0.03, 0.15, 1])
def test_live_clients_are_hardly_slowed_and_the_server_fills_when_they_stop(cost, live):
    server = Model(cost)
    server.run(10)
    assert server.throttle.limit == 64

    p95, _ = server.run(400, live)

    assert p95 < 1.5 * server.alone(live)
    server.run(25)
    assert server.throttle.limit == 64


@pytest.mark.parametrize("metrics", ["all", "gauges", None])
def test_a_server_with_capacity_to_spare_is_shared(metrics):
    server = Model(0.01, metrics=metrics)
    server.run(150, live=2)

    p95, ours = server.run(150, live=2)

    assert ours > 15
    assert p95 < 1.5 * server.alone(2)


@pytest.mark.parametrize("metrics", ["all", None])
def test_the_limit_stays_near_what_the_server_runs_without_a_queue(metrics):
    server = Model(0, room=8, metrics=metrics)
    server.run(60)

    assert 8 <= server.run(60)[1] <= 12


@pytest.mark.parametrize("metrics", ["all", None])
def test_rising_latency_lowers_the_limit_until_it_proves_to_be_the_norm(metrics):
    server = Model(0, metrics=metrics)
    server.step = 0.004
    server.run(30)
    assert server.throttle.limit == 64

    server.step *= 4
    server.run(30)
    assert server.throttle.limit <= 2

    server.run(200)
    assert server.throttle.limit == 64


def test_a_greater_allowed_slowdown_fills_a_server_without_metrics():
    usual, greater = (Model(0.05, metrics=None, slowdown=each).run(300)[1] for each in (1.3, 10))

    assert usual < 12 < 48 < greater


def test_refusals_of_requests_that_were_sent_together_halve_the_limit_once():
    throttle = Throttle(64, 1.3)
    throttle.limit = 32

    for _ in range(32):
        throttle.on_refusal(1, 2, 0)
    assert (throttle.limit, throttle.paused_until) == (16, 2.25)

    throttle.on_refusal(3, 4, 0)
    assert (throttle.limit, throttle.paused_until) == (8, 4.5)


@pytest.mark.parametrize(("tokens_per_second", "limit"), [(0, 1), (100, 0)])
def test_only_a_queue_that_really_moves_keeps_us_out(tokens_per_second, limit):
    throttle = Throttle(64, 1.3)

    for now in range(32):
        load = Load(running=4, waiting=4, finished=9, tokens=now * tokens_per_second)
        throttle.on_metrics(load, now, others=True, ours=0)
        if throttle.limit:
            break

    assert throttle.limit == limit


def test_calls_between_two_readings_show_in_the_totals():
    traffic = Traffic()
    assert not traffic.shows_others(Load(finished=1000), 0)
    traffic.begin(8)
    traffic.end(2, was_run=False, now=1)
    assert not traffic.shows_others(Load(finished=1000, running=6), 1)
    # One that a stop string ended still runs, and is already counted as finished.
    assert not traffic.shows_others(Load(finished=1001, running=6), 2)
    assert not traffic.shows_others(Load(finished=1001, running=5), 3)

    assert any(traffic.shows_others(Load(finished=1002, running=5), now) for now in (4, 5, 6))


@pytest.mark.parametrize(
    ("text", "load"),
    [
        (
            """# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="a} 9"} 2.0
vllm:num_requests_waiting{engine="1"} 1e0
vllm:num_requests_waiting_by_reason{reason="capacity"} 3.0
vllm:request_success_total{finished_reason="stop"} 7.0
vllm:request_success_total{finished_reason="abort"} 5.0""",
            Load(waiting=3, finished=7),
        ),
        (
            "llamacpp:requests_processing 4\r\nllamacpp:requests_deferred 1",
            Load(running=4, waiting=1),
        ),
        ("sglang:num_queue_reqs 2 1700000000\nsglang:num_running_reqs NaN", Load(waiting=2)),
        ("tgi_queue_size 3", Load(waiting=3)),
        ("<html>Not found</html>", None),
        ("vllm:num_requests_waiting many", None),
    ],
)
def test_each_servers_metrics_are_read(text, load):
    assert parse_load(text) == load


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("22:00-02:00", [0, 1, 22, 23]),
        ("9-11, 23 - 24", [9, 10, 23]),
        ("8:30-10:01", [9, 10]),
        ("0-24", list(range(24))),
    ],
)
def test_hours_may_cross_midnight(text, hours):
    moments = [datetime(2030, 1, 1, hour, tzinfo=UTC) for hour in range(24)]

    assert [each.hour for each in moments if Hours.parse(text).include(each)] == hours


@pytest.mark.parametrize("text", ["", "9", "9-9", "9-25", "9:60-10", "9-24:30", "9-10,"])
def test_what_is_not_a_span_of_hours_is_refused(text):
    with pytest.raises(ValueError, match="not a span of hours"):
        Hours.parse(text)
