"""Vast.ai, read-only."""

from time import sleep
from typing import Any

import httpx

from providers.clients import fields
from providers.clients.base import Client
from providers.offers import Lifecycle, Machine, Offer, Stock

MAX_OFFERS = 2000  # The search has no cursor.
PAGE_SIZE = 25
SECONDS_BETWEEN_PAGES = 1

_SEARCH = {
    "verified": {"eq": True},
    "rentable": {"eq": True},
    "rented": {"eq": False},
    "external": {"eq": False},
    "type": "on-demand",
    "order": [["dph_total", "asc"]],
    "limit": MAX_OFFERS,
}
_STATES = {
    "None": Lifecycle.STARTING,
    "loading": Lifecycle.STARTING,
    "rebooting": Lifecycle.STARTING,
    "running": Lifecycle.RUNNING,
    "stopped": Lifecycle.STOPPED,
    "frozen": Lifecycle.STOPPED,
    "exited": Lifecycle.STOPPED,
    "offline": Lifecycle.FAILED,
}


class Vast(Client):
    name = "vast"
    title = "Vast.ai"

    def offers(self) -> list[Offer]:
        # A search is a POST, though it changes nothing.
        found = self._read("/api/v0/bundles/", method="POST", json=_SEARCH)
        return [
            _offer(row, offer_id, gpu_name)
            for row in self._rows(found.get("offers"))
            if (offer_id := fields.text(row.get("id")))
            and (gpu_name := fields.text(row.get("gpu_name")))
        ]

    def machines(self) -> list[Machine]:
        found: dict[str, Machine] = {}
        query: dict[str, Any] = {"limit": PAGE_SIZE}
        for _ in self._pages():
            page = self._read("/api/v1/instances/", params=query)
            found |= {row.id: row for row in map(self._machine, self._rows(page.get("instances")))}
            if not (token := page.get("next_token")):
                break
            if token == query.get("after_token"):
                raise self._malformed()
            query["after_token"] = str(token)
            sleep(SECONDS_BETWEEN_PAGES)
        return list(found.values())

    def _retry_seconds(self, reply: httpx.Response, attempt: int) -> float | None:
        return None if _is_out_of_searches(reply) else super()._retry_seconds(reply, attempt)

    def _describe_error(self, reply: httpx.Response) -> str:
        if _is_out_of_searches(reply):
            return "allows no more searches until midnight UTC"
        if reply.status_code == httpx.codes.NOT_FOUND:  # Vast's status for a bad key.
            return "refused the API key, or VAST_API_URL is wrong"
        return super()._describe_error(reply)

    def _machine(self, row: dict[str, Any]) -> Machine:
        if not (machine_id := fields.text(row.get("id"))):
            raise self._malformed()
        return Machine(
            provider=self.name,
            id=machine_id,
            name=fields.text(row.get("label")),
            state=_STATES.get(str(row.get("actual_status", "")), Lifecycle.UNKNOWN),
            gpu_name=fields.text(row.get("gpu_name")),
            gpu_count=fields.count(row.get("num_gpus")),
            disk_gb=fields.size(row.get("disk_space")),
            region=fields.text(row.get("geolocation")),
            hourly_micro_usd=fields.price(row.get("dph_total")),
            created_at=fields.timestamp(row.get("start_date")),
        )


def _is_out_of_searches(reply: httpx.Response) -> bool:
    return reply.status_code == 429 and "search_quota_exceeded" in reply.text


def _offer(row: dict[str, Any], offer_id: str, gpu_name: str) -> Offer:
    region = fields.text(row.get("geolocation"))
    return Offer(
        id=f"{Vast.name}:{offer_id}",
        provider=Vast.name,
        gpu_name=gpu_name,
        gpu_count=fields.count(row.get("num_gpus")),
        vram_gb=fields.size(row.get("gpu_ram"), per=1024),
        regions=(region,) if region else (),
        stock=_stock(row),
        hourly_micro_usd=_hourly(row),
        storage_micro_usd_per_gb_month=fields.fee(row.get("storage_cost")),
        download_micro_usd_per_gb=fields.fee(row.get("inet_down_cost")),
        upload_micro_usd_per_gb=fields.fee(row.get("inet_up_cost")),
        reliability=fields.number(row.get("reliability", row.get("reliability2")), at_most=1),
        compute_capability=fields.size(row.get("compute_cap"), per=100),
        max_disk_gb=fields.size(row.get("disk_space")),
        max_seconds=fields.size(row.get("duration")),
    )


def _stock(row: dict[str, Any]) -> Stock:
    if row.get("rentable") is False or row.get("rented") is True:
        return Stock.NONE
    return Stock.AVAILABLE if row.get("rentable") is True else Stock.UNKNOWN


def _hourly(row: dict[str, Any]) -> int | None:
    """The price without storage. `dph_total` includes a default disk, which we cost separately."""
    if base := fields.price(row.get("dph_base")):
        return base
    total, disk = fields.price(row.get("dph_total")), fields.fee(row.get("storage_total_cost"))
    return total - disk if total and disk is not None and total > disk else None
