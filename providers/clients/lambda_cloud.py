"""Lambda Cloud, read-only. Its API quotes no storage or traffic fees, so they stay unknown."""

import re
from typing import Any

from providers.clients import fields
from providers.clients.base import Client
from providers.offers import Lifecycle, Machine, Offer, Stock

_STATES = {
    "booting": Lifecycle.STARTING,
    "active": Lifecycle.RUNNING,
    "unhealthy": Lifecycle.FAILED,
    "terminating": Lifecycle.ENDING,
    "terminated": Lifecycle.GONE,
    "preempted": Lifecycle.GONE,
}


class Lambda(Client):
    name = "lambda"
    title = "Lambda"

    def offers(self) -> list[Offer]:
        types = self._read("/instance-types").get("data")
        if not isinstance(types, dict):
            raise self._malformed()
        entries = {fields.text(name): fields.mapping(entry) for name, entry in types.items()}
        return [_offer(name, entry) for name, entry in entries.items() if name and _has_gpu(entry)]

    def machines(self) -> list[Machine]:
        return [self._machine(row) for row in self._rows(self._read("/instances").get("data"))]

    def _machine(self, row: dict[str, Any]) -> Machine:
        if not (machine_id := fields.text(row.get("id"))):
            raise self._malformed()
        kind = fields.mapping(row.get("instance_type"))
        specs = fields.mapping(kind.get("specs"))
        return Machine(
            provider=self.name,
            id=machine_id,
            name=fields.text(row.get("name")),
            state=_STATES.get(str(row.get("status")), Lifecycle.UNKNOWN),
            gpu_name=fields.text(kind.get("gpu_description")),
            gpu_count=fields.count(specs.get("gpus")),
            disk_gb=fields.size(specs.get("storage_gib")),
            region=fields.text(fields.mapping(row.get("region")).get("name")),
            hourly_micro_usd=_hourly(kind),
        )


def _has_gpu(entry: dict[str, Any]) -> bool:
    return fields.mapping(fields.mapping(entry.get("instance_type")).get("specs")).get("gpus") != 0


def _offer(name: str, entry: dict[str, Any]) -> Offer:
    kind = fields.mapping(entry.get("instance_type"))
    specs = fields.mapping(kind.get("specs"))
    gpu_name = fields.text(kind.get("gpu_description")) or fields.text(kind.get("description"))
    vram = re.search(r"\b(\d{1,4}) ?GB\b", f"{gpu_name} {fields.text(kind.get('description'))}")
    regions = entry.get("regions_with_capacity_available")
    stock = Stock.AVAILABLE if regions else Stock.NONE
    return Offer(
        id=f"{Lambda.name}:{name}",
        provider=Lambda.name,
        gpu_name=gpu_name or name,
        gpu_count=fields.count(specs.get("gpus")),
        vram_gb=fields.size(int(vram[1])) if vram else None,
        regions=tuple(filter(None, (fields.text(r.get("name")) for r in fields.mappings(regions)))),
        stock=stock if isinstance(regions, list) else Stock.UNKNOWN,
        hourly_micro_usd=_hourly(kind),
        max_disk_gb=fields.size(specs.get("storage_gib")),
    )


def _hourly(kind: dict[str, Any]) -> int | None:
    return fields.price((fields.number(kind.get("price_cents_per_hour")) or 0) / 100)
