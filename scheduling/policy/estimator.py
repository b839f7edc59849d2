"""Predicts when jobs will finish, if dispatch keeps its order.

A short backlog is replayed request by request (see `replay`). A long one keeps the engines full,
and is treated as a fluid that the tenants share by weight. An *end* is in seconds from now.
`arrivals` adds the delay that later jobs will cause.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from scheduling.policy.arrivals import LaterWork, Traffic
from scheduling.policy.backlog import OpenJob, Rules, Tenants, token_seconds
from scheduling.policy.bounds import Forecast
from scheduling.policy.capacity import Capacity
from scheduling.policy.lengths import median_longest
from scheduling.policy.priorities import JobOrder, prioritize
from scheduling.policy.replay import later_arrivals, replay, requests_of

_MAX_REPLAYED = 4096  # Requests. A longer backlog is estimated from averages.
_MAX_REPLAYED_BATCHES = 8


@dataclass(frozen=True, slots=True)
class DeadlineEstimator:
    capacity: Capacity
    rules: Rules
    traffic: Traffic = field(default_factory=Traffic)

    def forecasts(
        self,
        jobs: Sequence[OpenJob],
        tenants: Tenants,
        virtual_time: float,
        *,
        of: Collection[int] | None = None,
    ) -> dict[int, Forecast]:
        """Forecasts by job id, for all jobs or those in `of`, counting on later arrivals."""
        order = prioritize(jobs, tenants, self.capacity, self.rules)
        alone = self.medians(jobs, tenants, virtual_time)
        contended = self.medians(jobs, tenants, virtual_time, contended=True)
        waits = self.work_by_ends(jobs, tenants, virtual_time)
        later = LaterWork(self.traffic, order, tenants, self.capacity, self.rules)
        protected = self._protected_ends(order, tenants, virtual_time)
        forecasts = {}
        for job in jobs:
            if of is None or job.id in of:
                load = later.load(job)
                # The job runs in full batches for `load` of the time, so its two speeds average.
                slowdown = max(1, contended[job.id] / alone[job.id])
                running = alone[job.id] / (1 - load + load / slowdown)
                median = running + later.delay(job, waits[job.id])
                median = min(median, protected.get(job.id, math.inf))
                forecasts[job.id] = Forecast(median, load * median)
        return forecasts

    def medians(
        self,
        jobs: Sequence[OpenJob],
        tenants: Tenants,
        virtual_time: float,
        *,
        contended: bool = False,
    ) -> dict[int, float]:
        """The median seconds until each job ends, by job id, if no other arrives. With `contended`,
        more of the same work queues behind the jobs, and takes each slot that they leave."""
        order = prioritize(jobs, tenants, self.capacity, self.rules)
        queue_ends = self._queue_ends(order, tenants, virtual_time)
        max_replayed = min(_MAX_REPLAYED, _MAX_REPLAYED_BATCHES * self.capacity.max_concurrency)
        if sum(job.requests for job in jobs) <= max_replayed:
            ends = self._replayed_ends(order, queue_ends, contended)
        else:
            ends = self._averaged_ends(order, queue_ends, contended)
        for job_id, end in self._limited_ends(order, tenants, contended).items():
            ends[job_id] = max(ends[job_id], end)
        return {j.id: max(ends[j.id], self._min_seconds(j)) + j.finishing_seconds for j in jobs}

    def work_by_ends(
        self, jobs: Sequence[OpenJob], tenants: Tenants, virtual_time: float
    ) -> dict[int, float]:
        """The fleet seconds of all tenants' work that are done when each job ends, by job id."""
        order = prioritize(jobs, tenants, self.capacity, self.rules)
        leased, ends = self._leased_seconds(jobs), self._queue_ends(order, tenants, virtual_time)
        return {job_id: leased + seconds for job_id, seconds in ends.items()}

    def _protected_ends(
        self, order: JobOrder, tenants: Tenants, virtual_time: float
    ) -> dict[int, float]:
        """The promises' ends if other work delays them for as long as `protection` allows."""
        unhindered = self.medians(order.promises, tenants, virtual_time) if order.promises else {}
        return {
            job.id: max(unhindered[job.id], job.time_left - job.tail_margin(self.capacity))
            for job in order.promises
            if not (job.overruns or job.id in order.late)
        }

    def _min_seconds(self, job: OpenJob) -> float:
        """The job's shortest possible duration in seconds, however many workers there are."""
        handling = job.requests * self.capacity.overhead.handling
        return max(job.longest_input * self.capacity.lone_input, handling)

    def _replayed_ends(
        self, order: JobOrder, queue_ends: Mapping[int, float], contended: bool
    ) -> dict[int, float]:
        """The jobs' ends, from replaying their requests in the order of dispatch."""
        leased, starts, oldest = [], [], 0.0
        for queue in (order.promises, *order.queues.values()):
            start = 0.0
            for job in queue:
                requests, end = requests_of(job, self.capacity), queue_ends[job.id]
                leased += requests[: job.leased]
                for n, request in enumerate(requests[job.leased :], start=1):
                    starts.append((start + (end - start) * n / job.queued, request))
                start, oldest = end, max(oldest, job.age if job.leased else 0)
        queued = [request for _, request in sorted(starts, key=lambda pair: pair[0])]
        slots = round(self.capacity.max_concurrency)
        running, waiting = leased[:slots], leased[slots:] + queued
        # In the engines, promises and urgent jobs overtake the other requests that wait for a slot.
        first = {job.id for job in order.promises} | order.head_starts.keys()
        next_leased = slice(2 * slots)
        waiting[next_leased] = sorted(waiting[next_leased], key=lambda r: r.job_id not in first)
        # Running requests are prefilled and half decoded, unless their jobs have only just arrived.
        prefill = sum(request.input for request in running) * self.capacity.input
        drained = max(replay(running, self.capacity).values(), default=0)
        done = min(oldest, (prefill + drained) / 2)
        requests = running + waiting
        if contended:
            requests += later_arrivals(requests, self.capacity)
        ends = replay(requests, self.capacity)
        return {key: max(end - done, (end - min(done, prefill)) / 2) for key, end in ends.items()}

    def _averaged_ends(
        self, order: JobOrder, queue_ends: Mapping[int, float], contended: bool
    ) -> dict[int, float]:
        """The jobs' ends, from mean request costs with the engines full."""
        jobs = list(chain(order.promises, *order.queues.values()))
        idle_at = self._leased_seconds(jobs) + sum(map(self._queued_seconds, jobs))
        pace, slots = token_seconds(jobs, self.capacity), self.capacity.max_concurrency
        leased = sum(job.leased * job.request_seconds(self.capacity) for job in jobs)
        free_slots = slots - sum(job.leased for job in jobs)
        spare = leased * max(0, -free_slots) / (slots - free_slots or 1)  # Waiting for a slot.
        ends = {}
        for job in jobs:
            lengths = job.lengths
            start = queue_ends[job.id]
            if lengths.mean:  # Free slots fill at once, and the pace below counts their work.
                start -= max(0, free_slots) * job.request_seconds(self.capacity)
            if not (job.promised or job.id in order.head_starts):  # Those overtake the spare ones.
                start += spare
            start = max(0, start) if job.queued else -lengths.mean * pace / 2
            # Its last requests run among other jobs' if any are left, else in a draining engine.
            last = median_longest(lengths.mean, lengths.spread, min(job.requests, slots / 4))
            among_others = max(
                start + min(last, lengths.longest) * pace, min(0, start) + lengths.longest * pace
            )
            last_of_all = idle_at + self._draining_steps(job) * self.capacity.step
            ends[job.id] = among_others if contended else min(among_others, last_of_all)
        return ends

    def _queued_seconds(self, job: OpenJob) -> float:
        return job.queued * job.request_seconds(self.capacity)

    def _leased_seconds(self, jobs: Sequence[OpenJob]) -> float:
        """The fleet seconds left in leased requests. Running ones are half done, on average."""
        count = sum(job.leased for job in jobs)
        left = 1 - min(1, self.capacity.max_concurrency / count) / 2 if count else 0
        return left * sum(job.leased * job.request_seconds(self.capacity) for job in jobs)

    def _queue_ends(
        self, order: JobOrder, tenants: Tenants, virtual_time: float
    ) -> dict[int, float]:
        """The fleet seconds of queued work that are dispatched up to each job's last request."""
        share = self.rules.reserved_share
        fair = self._fair_ends(order, tenants, virtual_time)
        all_fair = max(fair.values(), default=0)
        ends, promised, at_risk = {}, 0.0, 0.0
        for job in order.promises:
            promised += self._queued_seconds(job)
            at_risk = min(promised, order.catch_up)
            shared = at_risk + (promised - at_risk) / max(share, 1e-9)
            ends[job.id] = min(shared, promised + all_fair)
        for job_id, seconds in fair.items():
            shared = at_risk + seconds / (1 - share) if share < 1 else math.inf
            ends[job_id] = min(shared, seconds + promised)
        return ends

    def _fair_ends(
        self, order: JobOrder, tenants: Tenants, virtual_time: float
    ) -> dict[int, float]:
        """`_queue_ends` for best-effort jobs alone. All tenants' VTC counters rise together, so
        jobs end in the order of the counter values at which they end."""
        changes = []  # (Counter value, change in seconds per counter unit, the job that ends.)
        for key, queue in order.queues.items():
            tenant = tenants[key]
            leased = sum(job.leased * job.request_weight for job in queue)
            count = max(tenant.served, virtual_time) + leased / tenant.weight
            for job in queue:
                rate = tenant.weight * job.request_seconds(self.capacity) / job.request_weight
                head_start = order.head_starts.get(job.id, 0)
                changes.append((count - head_start, rate, -math.inf))
                count += job.queued * job.request_weight / tenant.weight
                changes.append((count - head_start, -rate, job.id))
        ends, seconds, total_rate, last = {}, 0.0, 0.0, 0.0
        for count, rate, job_id in sorted(changes):
            seconds += total_rate * (count - last)
            total_rate, last = total_rate + rate, count
            if job_id > -math.inf:
                ends[int(job_id)] = seconds
        return ends

    def _draining_steps(self, job: OpenJob) -> float:
        """Extra steps as the engine drains. Outputs of equal length end in whole waves."""
        lengths, waves = job.lengths, job.requests / self.capacity.batch
        evenness = math.exp(-2 * (math.ceil(waves) - 1) * lengths.spread / max(lengths.mean, 1))
        return (
            max(0, lengths.longest - lengths.mean)
            + evenness * (math.ceil(waves) - waves) * lengths.mean
        )

    def _limited_ends(self, order: JobOrder, tenants: Tenants, contended: bool) -> dict[int, float]:
        """The ends of jobs under a tenant's concurrency limit, which runs them one by one."""
        capacity = self.capacity
        jobs = list(chain(order.promises, *order.queues.values()))
        work, done, tokens, requests = (defaultdict[int, float](float) for _ in range(4))
        for job in jobs:
            work[job.tenant_id] += job.requests * job.engine_seconds(capacity)
        ends, all_work = {}, math.inf if contended else sum(work.values())
        for job in jobs:
            key = job.tenant_id
            if limit := tenants[key].limit:
                done[key] += job.requests * job.engine_seconds(capacity)
                tokens[key] += job.requests * job.lengths.mean
                requests[key] += job.requests
                extra_steps = tokens[key] * max(0, 1 / limit - 1 / capacity.batch)
                alone = done[key] + extra_steps * capacity.step
                # Other tenants fill the remaining slots, for as long as they have work.
                when_full = done[key] * capacity.max_concurrency / limit
                running = min(when_full, alone + all_work - work[key])
                ends[job.id] = running + requests[key] * capacity.overhead.round_trip / limit
        return ends
