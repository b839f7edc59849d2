"""Approvals of proposals. Each covers one rental of exactly what its proposal says."""

import msgspec
from django.conf import settings

from billing.errors import DomainError
from experiments.models import Approval
from experiments.records.proposal import SHORT_DIGEST, Proposal
from inferenceflow.operations.renting.service import is_rehearsal
from providers.models import Instance
from scheduling.models import Worker
from workers.messages import machine_of


def approve(proposal: Proposal, *, reviewed_digest: str, by: str) -> Approval:
    """Record an approval. `reviewed_digest` proves that the file is the one that was reviewed."""
    proposal.pinned_image  # noqa: B018 - it raises if there is none.
    if len(reviewed_digest) < SHORT_DIGEST or not proposal.digest.startswith(reviewed_digest):
        raise DomainError(
            "That is not this proposal's digest, so the file may have changed: review it again "
            "with `experiment propose FILE`."
        )
    if not 0 < len(by.strip()) <= 200 or not by.isprintable():
        raise DomainError("The approver's name has 1 to 200 printable characters.")
    return usable_approval(proposal) or Approval.objects.create(
        digest=proposal.digest, proposal=msgspec.to_builtins(proposal), approved_by=by.strip()
    )


def usable_approval(proposal: Proposal) -> Approval | None:
    """The proposal's unspent approval, if any. One is spent once its instance has ended."""
    approvals = Approval.objects.filter(digest=proposal.digest)
    return approvals.exclude(instance__state__in=Instance.CLOSED).last()


def authorise(instance: Instance, worker: Worker) -> Approval:
    """Find or claim the approval that covers this instance, however it was rented, or raise."""
    if not settings.REVIEWED_GPU_EXPERIMENT_ENABLED:
        raise DomainError(
            f"The worker {worker} runs on a rented instance, and "
            "REVIEWED_GPU_EXPERIMENT_ENABLED is off."
        )
    approvals = Approval.objects.filter(instance=instance) or Approval.objects.filter(instance=None)
    candidates = {approval: _differences(approval, instance, worker) for approval in approvals}
    if not candidates:
        raise DomainError(
            f"The worker {worker} runs on a rented instance that no approval covers: see "
            "`experiment propose` and `experiment approve`."
        )
    approval, differences = min(candidates.items(), key=lambda pair: len(pair[1]))
    if differences:
        raise DomainError(
            f"{instance.name} is not what was approved as {approval}: {'; '.join(differences)}."
        )
    approval.instance = instance
    approval.save(update_fields=["instance"])
    return approval


def _differences(approval: Approval, instance: Instance, worker: Worker) -> list[str]:
    proposal, revision = msgspec.convert(approval.proposal, Proposal), worker.revision
    found: dict[str, object] = {
        "model": revision and revision.repository,
        "revision": revision and revision.revision,
        "context_length": revision and revision.context_length,
        "cloud": instance.cloud,
        "gpu_name": instance.gpu_name,
        "gpu_count": instance.gpu_count,
        "disk_gb": instance.disk_gb,
        "image": instance.image,
    }
    differences = [
        f"its {field} is {value}, not {getattr(proposal, field)}"
        for field, value in found.items()
        if value != getattr(proposal, field)
    ]
    if instance.budget_micro_usd > proposal.budget_micro_usd:
        differences.append(f"its budget is over {proposal.budget_usd} USD")
    if instance.expires_at - instance.created_at > proposal.length:
        differences.append(f"it is rented for longer than {proposal.duration}")
    expected = ("vllm", f"{proposal.gpu_count} x {proposal.gpu_name}")
    if (worker.engine, machine_of(worker.hardware)) != expected and not is_rehearsal():
        differences.append(f"its worker reports {worker.engine} on {worker.hardware}")
    return differences
