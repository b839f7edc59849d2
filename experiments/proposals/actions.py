"""The actions of `inferenceflow experiment` that lead to a rented GPU."""

import dataclasses
import getpass
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from pathlib import Path

import msgspec
from django.conf import settings
from django.core.management.base import CommandError

from billing.money import format_usd
from experiments.economics import cost_of_time
from experiments.output import Output, aligned, write_file
from experiments.proposals import approvals
from experiments.proposals.readiness import Readiness, check_readiness
from experiments.proposals.renting import rent_proposal
from experiments.records.proposal import SHIPPED, SHORT_DIGEST, Proposal, read_proposal
from inferenceflow.operations.renting.service import wait_until_ready
from providers.offers import Offer


def propose_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    about = "default: the shipped one"
    add("file", nargs="?", type=Path, default=SHIPPED, metavar="FILE", help=about)
    add("--image", metavar="NAME@sha256:DIGEST", help="the worker's image, to fill in")
    add("-o", "--output", type=Path, metavar="FILE", help="write the proposal here")
    add("--check", action="store_true", help="exit 0 only if nothing blocks it")


def propose(options: Namespace, output: Output) -> None:
    """Show a proposal for a rented GPU, and what blocks it. It rents and stores nothing."""
    proposal = read_proposal(options.file, image=options.image)
    if options.output:
        write_file(options.output, proposal.text)
        output.say(f"The proposal is in {options.output}.")
    readiness = check_readiness(proposal)
    data = {
        "proposal": msgspec.to_builtins(proposal),
        "digest": proposal.digest,
        "offer": msgspec.to_builtins(readiness.offer),
        "ready": readiness.is_ready,
        "blockers": [dataclasses.asdict(blocker) for blocker in readiness.blockers],
    }
    output.result(data, _review(proposal, readiness))
    if options.check and not readiness.is_ready:
        raise CommandError("The proposal is blocked.")


def approve_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--digest", required=True, help="as `propose` showed it")
    add("--by", metavar="NAME", help="who approves (default: your login name)")


def approve(options: Namespace, output: Output) -> None:
    """Approve one rental of exactly this proposal."""
    approval = approvals.approve(
        read_proposal(options.file),
        reviewed_digest=options.digest,
        by=options.by or getpass.getuser(),
    )
    output.result(
        {"digest": approval.digest, "approved_by": approval.approved_by},
        [f"{approval} is approved by {approval.approved_by}, for one rental. Nothing is rented."],
    )


def rent_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")


def rent(options: Namespace, output: Output) -> None:
    """Rent what an approved proposal says, and wait for its worker. This spends money."""
    proposal = read_proposal(options.file)
    instance = rent_proposal(proposal)
    minutes = -(-proposal.length // timedelta(minutes=1))
    output.say(
        f"{instance.name} is being paid for until `inferenceflow release {instance.name}`.\n"
        f"Guard it now, in another terminal: inferenceflow guard {instance.provider_id or 'POD_ID'}"
        f" --budget-usd {proposal.budget_usd} --minutes {minutes}\nWaiting for its worker."
    )
    worker = wait_until_ready(instance, timedelta(seconds=settings.RENTAL_START_SECONDS))
    instance.refresh_from_db()
    approvals.authorise(instance, worker)
    output.result(
        {"instance": instance.name, "pod_id": instance.provider_id, "engine": worker.engine},
        [f"{instance.name} is ready, with the {worker.engine} engine on {worker.hardware}."],
    )


def _review(proposal: Proposal, readiness: Readiness) -> list[str]:
    rows = [
        [field, "(to fill in)" if value is None else str(value)]
        for field, value in msgspec.structs.asdict(proposal).items()
    ]
    rows += [
        ["digest", proposal.digest[:SHORT_DIGEST]],
        ["quote", _quote(proposal, readiness.offer)],
    ]
    blockers = [f"- {blocker}" for blocker in readiness.blockers]
    verdict = "Ready to rent." if readiness.is_ready else "Not ready to rent:"
    return [*aligned(rows, left=2), "", verdict, *blockers]


def _quote(proposal: Proposal, offer: Offer | None) -> str:
    storage = offer.storage_hourly_micro_usd(proposal.disk_gb) if offer else None
    if offer is None or offer.hourly_micro_usd is None or storage is None:
        return "unknown"
    hourly = offer.hourly_micro_usd + storage
    whole = cost_of_time(hourly, proposal.length.total_seconds()) or 0
    return (
        f"{format_usd(hourly)} an hour with its disk, so an estimated {format_usd(whole)} for "
        f"{proposal.duration}; stock: {offer.stock}"
    )
