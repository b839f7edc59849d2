"""One seed's customer traffic, into which faults are injected."""

import random
from collections.abc import Sequence

from experiments.drill.customers import Batch, Customer, Lines, make_lines
from experiments.drill.target import Target

_LOW_BACKLOG = 20  # Lines, for each customer.
_OPEN = "total_requests - answered_requests - failed_requests"


class Scenario:
    def __init__(self, seed: int, target: Target, customers: Sequence[Customer]) -> None:
        self.target = target
        self.rng = random.Random(seed)
        self.prober, *self.customers = customers
        self.files = [make_lines(self.rng, self.rng.randint(25, 45)) for _ in self.customers]
        self.probe = make_lines(self.rng, 1)
        self.batches: list[Batch] = []

    def submit(self, customer: Customer, lines: Lines, **options: str) -> Batch:
        self.batches.append(customer.submit(lines, **options))
        return self.batches[-1]

    def submit_probe(self) -> Batch:
        """Submit a one-line batch, which needs every process but beat in order to finish."""
        return self.submit(self.prober, self.probe)

    def reach_mid_run(self) -> list[int]:
        """Wait until several tenants' batches are part answered; return leased request ids."""

        def requests_in_flight() -> list[int]:
            self._top_up()
            tenants = {batch.customer.name for batch in self.batches_in_mid_run()}
            return self.target.requests_in_flight() if len(tenants) > 1 else []

        return self.target.wait("batches to be in mid-run", requests_in_flight)

    def batches_in_mid_run(self) -> list[Batch]:
        """The batches that are part answered, those with the most lines left first."""
        sql = f"""SELECT public_id FROM scheduling_job WHERE kind = 'batch'
            AND status = 'in_progress' AND answered_requests > 0 ORDER BY {_OPEN} DESC"""
        by_id = {batch.id: batch for batch in self.batches}
        return [by_id[batch_id] for batch_id in self.target.query(sql)]

    def _top_up(self) -> None:
        sql = f"SELECT public_id, status, {_OPEN} FROM scheduling_job WHERE status = ANY(%s)"
        jobs = self.target.query(sql, ["validating", "in_progress"])
        left = {name: _LOW_BACKLOG if status == "validating" else n for name, status, n in jobs}
        for customer, lines in zip(self.customers, self.files, strict=True):
            if sum(left.get(batch.id, 0) for batch in customer.batches) < _LOW_BACKLOG:
                self.submit(customer, lines)
