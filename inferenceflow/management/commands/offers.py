from typing import Any

from django.core.management.base import CommandParser

from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.renting.display import UNKNOWN, hardware, usd
from inferenceflow.operations.renting.saved_offers import live_listing
from inferenceflow.output.formats import as_json, table
from providers.offers import Offer

_HEADER = ("ID", "GPU", "VRAM", "STOCK", "AN HOUR", "DISK GB-MONTH", "GB DOWN", "GB UP")


class Command(OperatorCommand):
    help = "List the GPUs on offer at each provider that has a key. It only reads."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--complete", action="store_true", help="leave out quotes with an unknown fee")
        add("--json", action="store_true", help="print JSON, which `compare_costs --from` reads")

    def handle(self, *, complete: bool, json: bool, **options: Any) -> None:
        listing = live_listing()
        listing.offers = [offer for offer in listing.offers if offer.is_complete or not complete]
        if json:
            self.stdout.write(as_json(listing))
        elif listing.offers:
            self.stdout.write(table(_HEADER, map(_row, listing.offers)))
        else:
            self.stdout.write("No offer has a complete quote." if complete else "No offers.")
        for failure in listing.failures.values():
            self.stderr.write(failure)


def _row(offer: Offer) -> list[str]:
    return [
        offer.id,
        hardware(offer),
        f"{offer.vram_gb:g} GB" if offer.vram_gb else UNKNOWN,
        offer.stock,
        usd(offer.hourly_micro_usd),
        usd(offer.storage_micro_usd_per_gb_month),
        usd(offer.download_micro_usd_per_gb),
        usd(offer.upload_micro_usd_per_gb),
    ]
