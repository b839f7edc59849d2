"""Read-only checks for what blocks a proposal's rental."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.conf import settings

from billing.errors import DomainError
from billing.money import format_usd
from experiments.proposals.approvals import usable_approval
from experiments.records.proposal import Proposal
from inferenceflow.operations.renting.service import is_rehearsal, redis_blocker
from providers import discovery
from providers.guard.status import guard_blocker
from providers.offers import Offer
from providers.watchdog import watchdog_blocker
from scheduling.models import ServedModel

_GATES = ("PROVISIONING_ENABLED", "REVIEWED_GPU_EXPERIMENT_ENABLED")


@dataclass(frozen=True, slots=True)
class Blocker:
    code: str
    message: str
    waived: bool = False  # In a rehearsal, whose pod runs on this machine.

    def __str__(self) -> str:
        return self.message + (" (Waived: this is a rehearsal.)" if self.waived else "")


@dataclass(frozen=True, slots=True)
class Readiness:
    offer: Offer | None
    model: ServedModel | None
    blockers: list[Blocker]

    @property
    def is_ready(self) -> bool:
        return all(blocker.waived for blocker in self.blockers)


def check_readiness(proposal: Proposal) -> Readiness:
    offer, market_blockers = _quote(proposal)
    model = _served_model(proposal)
    blockers = [
        *_proposal_blockers(proposal, model),
        *market_blockers,
        *_ceiling_blockers(proposal),
        *_deployment_blockers(),
    ]
    return Readiness(offer, model, blockers)


def _served_model(proposal: Proposal) -> ServedModel | None:
    return ServedModel.objects.filter(
        revisions__is_current=True,
        revisions__repository=proposal.model,
        revisions__revision=proposal.revision,
        revisions__context_length=proposal.context_length,
    ).first()


def _proposal_blockers(proposal: Proposal, model: ServedModel | None) -> Iterator[Blocker]:
    try:
        proposal.pinned_image  # noqa: B018 - it raises if there is none.
    except DomainError as error:
        yield Blocker("image_not_pinned", str(error))
    if model is None:
        yield Blocker(
            "model_not_served",
            f"The model is not served as proposed: run `register_model {proposal.model} --revision "
            f"{proposal.revision} --context-length {proposal.context_length}`.",
        )
    if usable_approval(proposal) is None:
        message = "This exact proposal has no unspent approval: see `experiment approve`."
        yield Blocker("not_approved", message)


def _quote(proposal: Proposal) -> tuple[Offer | None, list[Blocker]]:
    if proposal.provider not in discovery.configured():
        message = "Stock and price are unknown: RUNPOD_API_KEY is not set."
        return None, [Blocker("no_quote", message)]
    market = discovery.discover_offers(proposal.provider)
    if failure := market.failures.get(proposal.provider):
        return None, [Blocker("no_quote", f"Stock and price are unknown: {failure}")]
    wanted = (proposal.cloud, proposal.gpu_name, proposal.gpu_count)
    offer = next((o for o in market.found if (o.cloud, o.gpu_name, o.gpu_count) == wanted), None)
    blockers = []
    if offer is None or not offer.in_stock:
        message = (
            f"RunPod shows no stock of {proposal.gpu_name} in its {proposal.cloud} cloud: wait, or "
            "write another proposal. Other hardware is never substituted."
        )
        blockers.append(Blocker("no_stock", message))
    if offer and not offer.is_complete:
        message = f"The quote is incomplete: it lacks the {', '.join(offer.unknown_fees)}."
        blockers.append(Blocker("incomplete_quote", message))
    return offer, blockers


def _ceiling_blockers(proposal: Proposal) -> Iterator[Blocker]:
    if proposal.budget_micro_usd > settings.MAX_RENTAL_SPEND_MICRO_USD:
        most = format_usd(settings.MAX_RENTAL_SPEND_MICRO_USD)
        yield Blocker("over_ceiling", f"The budget is over MAX_RENTAL_SPEND_USD ({most}).")
    if proposal.length.total_seconds() > settings.MAX_RENTAL_HOURS * 3600:
        hours = settings.MAX_RENTAL_HOURS
        yield Blocker("over_ceiling", f"The duration is over MAX_RENTAL_HOURS ({hours:g}).")


def _deployment_blockers() -> Iterator[Blocker]:
    if message := redis_blocker():
        yield Blocker("redis_not_usable", message, waived=is_rehearsal())
    if message := watchdog_blocker():
        yield Blocker("no_watchdog", message, waived=is_rehearsal())
    if message := guard_blocker():
        yield Blocker("no_guard", message)
    for gate in _GATES:
        if not getattr(settings, gate):
            yield Blocker("gate_off", f"{gate} is off.")
