"""A run's economics, from its machine's paid time and the runs that the machine carried."""

import dataclasses
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.utils import timezone

from billing import rates
from billing.errors import DomainError
from billing.money import format_usd
from billing.pricing import Price, Tokens
from experiments.economics import Economics, Fees, Work, cost_of_time
from experiments.models import Invoice, Run
from experiments.runs.audit import audit, caveats, require_clean
from experiments.runs.comparison import SIMULATED
from experiments.runs.figures import measure
from scheduling.policy.durations import format_duration


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class OwnMachine:
    """The costs that an operator gives for a machine that InferenceFlow did not rent."""

    hourly_micro_usd: int | None = None
    storage_micro_usd: int | None = None
    ancillary_micro_usd: int | None = None
    uptime: timedelta | None = None


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Statement:
    run: Run
    counted: list[Run]
    work: Work
    fees: Fees
    estimate: Economics | None
    invoice: Invoice | None
    attested: Economics | None
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        estimate = self.estimate and {
            "paid_seconds": self.work.paid_seconds,
            "fees_micro_usd": dataclasses.asdict(self.fees),
            "is_lower_bound": bool(self.fees.unknown),
            **dataclasses.asdict(self.estimate),
        }
        invoice = None
        if self.invoice and self.attested:
            invoice = {
                "paid_seconds": self.invoice.paid_seconds,
                "attested_by": self.invoice.attested_by,
                "attested_at": self.invoice.attested_at.isoformat(),
                **dataclasses.asdict(self.attested),
            }
        return {
            "name": self.run.name,
            "engine": self.run.engine,
            "simulated": self.run.is_simulated,
            "instance": self.run.instance and self.run.instance.name,
            "runs": [run.name for run in self.counted],
            "input_tokens": self.work.tokens.input,
            "output_tokens": self.work.tokens.output,
            "working_seconds": self.work.working_seconds,
            "estimate": estimate,
            "invoice": invoice,
            "notes": self.notes,
        }

    def tables(self) -> Iterator[list[list[str]]]:
        """A table for the estimate and one for the invoice, so that no figure mixes them."""
        if self.estimate:
            parts = [
                [f"  {part}", "unknown" if fee is None else format_usd(fee)]
                for part, fee in dataclasses.asdict(self.fees).items()
            ]
            title = "Estimate, a lower bound" if self.fees.unknown else "Estimate"
            yield _table(title, self.work, self.estimate, parts)
        if self.invoice and self.attested:
            work = dataclasses.replace(self.work, paid_seconds=self.invoice.paid_seconds)
            title = f"Invoice, attested by {self.invoice.attested_by}"
            yield _table(title, work, self.attested, [])


def build(run: Run, own: OwnMachine, reference: Price | None) -> Statement:
    counted, work = _work(run, own)
    fees, invoice = _fees(run, own, work), _invoice_of(run)
    tiers = {format_duration(t.window): t.price for t in rates.tiers_of(run.served_model.name)}
    estimate = attested = None
    if fees.known_total is not None:
        estimate = Economics.of(work, fees.known_total, tiers, reference)
    if invoice:
        invoiced = dataclasses.replace(work, paid_seconds=invoice.paid_seconds)
        attested = Economics.of(invoiced, invoice.total_micro_usd, tiers, reference)
    return Statement(
        run=run,
        counted=counted,
        work=work,
        fees=fees,
        estimate=estimate,
        invoice=invoice,
        attested=attested,
        notes=list(_notes(run, counted, own, is_priced=bool(estimate or attested))),
    )


def attest(run: Run, own: OwnMachine, *, total_micro_usd: int, by: str) -> Invoice:
    if own != OwnMachine(uptime=own.uptime):
        raise DomainError(
            "An invoice is the whole bill, and is never mixed with an estimate: leave out "
            "--hourly-usd, --storage-usd and --ancillary-usd."
        )
    if not 0 < len(by.strip()) <= 200 or not by.isprintable():
        raise DomainError("An invoice needs --attested-by NAME, of up to 200 characters.")
    if run.instance and run.instance.is_open:
        raise DomainError(f"{run.instance.name} is still rented, so its bill is open: release it.")
    _, work = _work(run, own)
    return run.invoices.create(
        total_micro_usd=total_micro_usd, paid_seconds=work.paid_seconds, attested_by=by.strip()
    )


def _work(run: Run, own: OwnMachine) -> tuple[list[Run], Work]:
    require_clean(run)
    counted = [run]
    if run.instance:
        if own != OwnMachine():
            raise DomainError(
                f"{run} ran on {run.instance.name}, whose uptime and quote are on record: leave "
                "out the options that describe a machine, or attest its invoice."
            )
        siblings = Run.objects.filter(instance=run.instance).order_by("pk")
        counted = [each for each in siblings if each == run or not audit(each)]
        paid = run.instance.paid_uptime(timezone.now())
    else:
        paid = own.uptime or (run.finished_at or timezone.now()) - run.created_at
    figures = [measure(each.recording, workers=len(each.workers)) for each in counted]
    work = Work(
        tokens=sum((Tokens(f.input_tokens, f.output_tokens) for f in figures), Tokens()),
        working_seconds=sum(f.seconds for f in figures),
        paid_seconds=paid.total_seconds(),
    )
    if work.paid_seconds < work.working_seconds or own.uptime == timedelta():
        raise DomainError(f"The uptime is less than the {work.working_seconds:.1f} s measured.")
    return counted, work


def _fees(run: Run, own: OwnMachine, work: Work) -> Fees:
    if instance := run.instance:
        return Fees(
            compute=cost_of_time(instance.hourly_micro_usd, work.paid_seconds),
            storage=cost_of_time(instance.storage_hourly_micro_usd, work.paid_seconds),
            ancillary=instance.ancillary_micro_usd,
        )
    return Fees(
        compute=cost_of_time(own.hourly_micro_usd, work.paid_seconds),
        storage=own.storage_micro_usd,
        ancillary=own.ancillary_micro_usd,
    )


def _invoice_of(run: Run) -> Invoice | None:
    if run.instance:
        return Invoice.objects.filter(run__instance=run.instance).last()
    return run.invoices.last()


def _notes(run: Run, counted: list[Run], own: OwnMachine, *, is_priced: bool) -> Iterator[str]:
    if run.is_simulated:
        yield SIMULATED
    if not is_priced:
        yield "The machine's cost is unknown: give --hourly-usd, or --invoice-usd."
    elif run.instance is None and own.hourly_micro_usd is not None and own.uptime is None:
        yield "The estimate's uptime is the run's own. Give --uptime to count loading and waiting."
    if run.instance and run.instance.is_open:
        yield f"{run.instance.name} is still rented, so its cost is still growing."
    yield from (f"{each}: {caveat}" for each in counted for caveat in caveats(each))


def _table(title: str, work: Work, result: Economics, parts: list[list[str]]) -> list[list[str]]:
    rows = [
        [title, ""],
        ["Paid uptime", format_duration(timedelta(seconds=work.paid_seconds))],
        ["Utilisation", f"{work.utilisation:.1%}"],
        ["Cost", format_usd(result.cost_micro_usd)],
        *parts,
        ["A million tokens", format_usd(result.micro_usd_per_million_tokens)],
        ["  if never idle", format_usd(result.micro_usd_per_million_tokens_if_never_idle)],
        ["  of output alone", format_usd(result.micro_usd_per_million_output_tokens)],
    ]
    for tier, margin in result.tiers.items():
        even = margin.break_even_utilisation
        rows += [
            [f"Revenue at the {tier} rates", format_usd(margin.revenue_micro_usd)],
            ["  margin", _with_share(margin.margin_micro_usd, margin.margin_share)],
            ["  break-even utilisation", _break_even(even)],
        ]
    if saving := result.saving:
        rows += [
            ["At the reference price", format_usd(saving.reference_micro_usd)],
            ["  saving", _with_share(saving.saving_micro_usd, saving.saving_share)],
        ]
    return rows


def _with_share(micro_usd: int, share: float | None) -> str:
    return format_usd(micro_usd) + ("" if share is None else f" ({share:,.0%})")


def _break_even(share: float | None) -> str:
    if share is None:
        return "never"
    return f"{share:.1%}" if share <= 1 else f"never ({share:,.0%})"
