"""Offers and machines, normalised across providers. An unknown value is None, never 0."""

import enum
import math
from datetime import datetime
from typing import Annotated

import msgspec

HOURS_PER_MONTH = 720

MicroUsd = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
Size = Annotated[float, msgspec.Meta(gt=0, le=10**12)]


class Stock(enum.StrEnum):
    UNKNOWN = "unknown"
    NONE = "none"
    LOW = "low"
    AVAILABLE = "available"


class Lifecycle(enum.StrEnum):
    UNKNOWN = "unknown"
    STARTING = "starting"
    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"
    ENDING = "ending"
    GONE = "gone"


class Offer(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    provider: str
    gpu_name: str  # As the provider spells it.
    gpu_count: Annotated[int, msgspec.Meta(gt=0, le=10**4)] | None = None
    vram_gb: Size | None = None  # Of each GPU.
    cloud: str | None = None
    regions: tuple[str, ...] = ()
    stock: Stock = Stock.UNKNOWN
    hourly_micro_usd: MicroUsd | None = None  # The whole machine, without its disk.
    storage_micro_usd_per_gb_month: MicroUsd | None = None
    download_micro_usd_per_gb: MicroUsd | None = None
    upload_micro_usd_per_gb: MicroUsd | None = None
    reliability: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    compute_capability: Size | None = None
    max_disk_gb: Size | None = None
    max_seconds: Size | None = None

    @property
    def in_stock(self) -> bool:
        return self.stock in (Stock.LOW, Stock.AVAILABLE)

    @property
    def unknown_fees(self) -> list[str]:
        fees = {
            "hourly price": self.hourly_micro_usd,
            "storage fee": self.storage_micro_usd_per_gb_month,
            "download fee": self.download_micro_usd_per_gb,
            "upload fee": self.upload_micro_usd_per_gb,
        }
        return [name for name, fee in fees.items() if fee is None]

    @property
    def is_complete(self) -> bool:
        return not self.unknown_fees

    def storage_hourly_micro_usd(self, disk_gb: float) -> int | None:
        monthly = self.storage_micro_usd_per_gb_month
        return None if monthly is None else math.ceil(monthly * disk_gb / HOURS_PER_MONTH)

    def hourly_with_disk_micro_usd(self, disk_gb: float) -> int:
        """The price of an hour, with a disk of that size. An unknown fee counts as 0."""
        return (self.hourly_micro_usd or 0) + (self.storage_hourly_micro_usd(disk_gb) or 0)


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    """An instance as its provider reports it, whoever rented it. Holds none of its secrets."""

    provider: str
    id: str
    name: str | None = None
    state: Lifecycle = Lifecycle.UNKNOWN
    gpu_name: str | None = None
    gpu_count: int | None = None
    disk_gb: float | None = None
    region: str | None = None
    hourly_micro_usd: int | None = None
    created_at: datetime | None = None
