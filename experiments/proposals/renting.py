"""Renting exactly what was approved."""

from billing.errors import DomainError
from experiments.proposals.approvals import usable_approval
from experiments.proposals.readiness import check_readiness
from experiments.records.proposal import Proposal
from inferenceflow.operations.renting import service
from providers.models import Instance


def rent_proposal(proposal: Proposal) -> Instance:
    """Rent the proposal's instance. Safe to repeat, since an approval rents only once."""
    approval = usable_approval(proposal)
    if approval and approval.instance and approval.instance.is_open:
        return approval.instance
    readiness = check_readiness(proposal)
    if not (readiness.is_ready and approval and readiness.offer and readiness.model):
        blockers = "".join(f"\n- {b}" for b in readiness.blockers if not b.waived)
        raise DomainError(f"Nothing was rented, because of these blockers:{blockers}")
    approval.instance = service.rent(
        offer_id=readiness.offer.id,
        model=readiness.model,
        image=proposal.pinned_image,
        duration=proposal.length,
        budget_micro_usd=proposal.budget_micro_usd,
        disk_gb=proposal.disk_gb,
        key=f"approval:{approval.pk}",
    )
    approval.save(update_fields=["instance"])
    if not approval.instance.is_open:
        raise DomainError(f"{approval.instance.name} has ended: approve the proposal again.")
    return approval.instance
