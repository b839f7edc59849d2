"""Replays a short backlog through a model of continuous batching, request by request.

Averages mislead here: prompts that enter together are all prefilled before decoding goes on, and
each request that ends speeds up the others.
"""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from scheduling.policy.backlog import OpenJob
from scheduling.policy.capacity import Capacity

_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples modulo 1 spread evenly, however few are taken.
_LATER_BATCHES = 2
_NO_JOB = -1


class ReplayedRequest(NamedTuple):
    job_id: int
    input: float
    output: float


def requests_of(job: OpenJob, capacity: Capacity) -> list[ReplayedRequest]:
    """Stand-ins for a job's requests, with the expected mean, spread and longest output."""
    lengths = job.lengths
    half_width = min(math.sqrt(3) * lengths.spread, lengths.longest - lengths.mean, lengths.mean)
    half_width = max(0, half_width)  # The longest of one or two may be under the mean.
    offsets = (2 * ((0.5 + n * _GOLDEN) % 1) - 1 for n in range(job.requests))
    outputs = [lengths.mean + half_width * offset for offset in offsets]
    outputs[outputs.index(max(outputs))] = lengths.longest
    return [ReplayedRequest(job.id, job.computed_input(capacity), output) for output in outputs]


def later_arrivals(requests: list[ReplayedRequest], capacity: Capacity) -> list[ReplayedRequest]:
    """An even sample of the requests, large enough to keep the engines full behind them."""
    count = round(_LATER_BATCHES * capacity.max_concurrency) if requests else 0
    sample = (requests[int(n * _GOLDEN % 1 * len(requests))] for n in range(count))
    return [request._replace(job_id=_NO_JOB) for request in sample]


def replay(requests: Iterable[ReplayedRequest], capacity: Capacity) -> dict[int, float]:
    """The second at which each job's last request ends, if the requests start in this order."""
    token_cost = max(0, capacity.output - capacity.step / capacity.batch)
    running: list[tuple[float, int]] = []  # The step at which each ends, and its job.
    ends, step, seconds, slots = {}, 0.0, 0.0, round(capacity.max_concurrency)

    def end_one() -> None:
        nonlocal step, seconds
        pace = max(capacity.step + len(running) * token_cost, len(running) * capacity.output)
        seconds += (running[0][0] - step) * pace
        step, job_id = heapq.heappop(running)
        ends[job_id] = seconds

    for request in requests:
        while running and (len(running) >= slots or running[0][0] <= step):
            end_one()
        seconds += request.input * capacity.input
        heapq.heappush(running, (step + request.output, request.job_id))
    while running:
        end_one()
    return ends
