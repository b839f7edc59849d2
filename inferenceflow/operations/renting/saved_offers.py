"""Offers from the providers or from a file, in the form that `offers --json` writes."""

import json
from pathlib import Path

import msgspec

from billing.errors import DomainError
from providers.discovery import NO_KEYS, configured, discover_offers
from providers.offers import Offer

_MAX_FILE_BYTES = 64 * 2**20


class Listing(msgspec.Struct, kw_only=True):
    offers: list[Offer]
    failures: dict[str, str] = {}


def live_listing() -> Listing:
    """Fetch the providers' offers, cheapest first. Fails only if no provider answers."""
    if not configured():
        raise DomainError(NO_KEYS)
    discovery = discover_offers()
    if len(discovery.failures) == len(configured()):
        raise DomainError(" ".join(discovery.failures.values()))
    offers = sorted(
        discovery.found, key=lambda o: (not o.hourly_micro_usd, o.hourly_micro_usd or 0)
    )
    return Listing(offers=offers, failures=discovery.failures)


def saved_listing(path: Path) -> Listing:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        # A shell on Windows saves output as UTF-16, or with a byte order mark.
        text = content.decode(json.detect_encoding(content))
        saved: Listing | list[Offer] = msgspec.json.decode(text, type=Listing | list[Offer])
    except OSError as error:
        raise DomainError(f"{path} cannot be read ({error.strerror}).") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DomainError(
            f"{path} is not what `inferenceflow offers --json` writes ({error!s:.200})."
        ) from None
    return saved if isinstance(saved, Listing) else Listing(offers=saved)
