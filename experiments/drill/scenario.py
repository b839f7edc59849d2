"""One seed's customers at work: what a fault is injected into."""

import random
from collections.abc import Sequence

from experiments.drill.customers import Batch, Customer, Lines, make_lines
from experiments.drill.site import Site

_LOW_BACKLOG = 20  # Lines, for each customer.
_OPEN = "total_requests - answered_requests - failed_requests"


class Scenario:
    def __init__(self, seed: int, site: Site, customers: Sequence[Customer]) -> None:
        self.site = site
        self.chance = random.Random(seed)
        self.prober, *self.customers = customers
        self.files = [make_lines(self.chance, self.chance.randint(25, 45)) for _ in self.customers]
        self.probe = make_lines(self.chance, 1)
        self.batches: list[Batch] = []

    def submit(self, customer: Customer, lines: Lines, *, poison: str | None = None) -> Batch:
        self.batches.append(customer.submit(lines, poison=poison))
        return self.batches[-1]

    def submit_probe(self) -> Batch:
        """One line, which needs every process but beat on its way from upload to result file."""
        return self.submit(self.prober, self.probe)

    def reach_mid_run(self) -> list[int]:
        """The requests in flight, once several tenants' batches are part answered."""

        def requests_in_flight() -> list[int]:
            self._top_up()
            tenants = {batch.customer.name for batch in self.batches_in_mid_run()}
            return self.site.requests_in_flight() if len(tenants) > 1 else []

        return self.site.wait("batches to be in mid-run", requests_in_flight)

    def batches_in_mid_run(self) -> list[Batch]:
        """Those with the most left come first."""
        sql = f"""SELECT public_id FROM scheduling_job
            WHERE status = 'in_progress' AND answered_requests > 0 ORDER BY {_OPEN} DESC"""
        by_id = {batch.id: batch for batch in self.batches}
        return [by_id[batch_id] for batch_id in self.site.query(sql)]

    def _top_up(self) -> None:
        sql = f"SELECT public_id, status, {_OPEN} FROM scheduling_job WHERE status = ANY(%s)"
        jobs = self.site.query(sql, ["validating", "in_progress"])
        left = {name: _LOW_BACKLOG if status == "validating" else n for name, status, n in jobs}
        for customer, lines in zip(self.customers, self.files, strict=True):
            if sum(left.get(batch.id, 0) for batch in customer.batches) < _LOW_BACKLOG:
                self.submit(customer, lines)
