"""The wire protocol between the control plane and a pooled worker.

A pooled worker runs an ordinary worker of one model as its child, which speaks `messages`. These
messages only say which model that is. Both are plain JSON in the pooled worker's own Redis lists.
New fields need defaults, and unknown fields are ignored.
"""

import enum
from typing import Annotated, Final

import msgspec

from workers.messages import Amount, Count, Label, SlotCount

MAX_MODELS: Final = 64
MAX_HEARTBEAT_BYTES: Final = 64 * 1024
MAX_ERROR_CHARACTERS: Final = 500
ORDERS_PREFIX: Final = "inferenceflow:pool-orders:"
REPORTS_PREFIX: Final = "inferenceflow:pool-reports:"


def orders_key(worker: str) -> str:
    return f"{ORDERS_PREFIX}{worker}"


def reports_key(worker: str) -> str:
    return f"{REPORTS_PREFIX}{worker}"


class PoolState(enum.StrEnum):
    UNLOADED = "unloaded"
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"  # Its model finishes what it holds, before a swap or an unload.
    FAILED = "failed"  # The ordered model did not load. It waits for another order.
    STOPPED = "stopped"  # It was asked to stop, and takes no more orders.


class Offer(msgspec.Struct, frozen=True, kw_only=True):
    """A model that a pooled worker may load, and the kind of worker that it would then be."""

    model: Label
    engine: Label
    hardware: Label
    slots: SlotCount
    idle_seconds: Amount | None = None  # The worker exits after this long without a request.


class PoolHeartbeat(msgspec.Struct, frozen=True, kw_only=True):
    boot_id: Label
    offers: Annotated[list[Offer], msgspec.Meta(min_length=1, max_length=MAX_MODELS)]
    gpus: Annotated[int, msgspec.Meta(ge=0, le=1024)]
    state: PoolState
    order: Count = 0  # The number of the last `Placement` that it took.
    model: Label | None = None  # The one that is loading, ready or draining, or that failed.
    load: Count = 0  # Counts this boot's loads.
    load_seconds: Amount | None = None  # How long the last one took, once it is ready.
    error: Annotated[str, msgspec.Meta(max_length=MAX_ERROR_CHARACTERS)] = ""


class PoolOrder(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower):
    """A message to a pooled worker, which ignores it if `boot_id` is not its own."""

    boot_id: str


class Placement(PoolOrder, frozen=True, kw_only=True):
    """The model to hold. It is sent again for as long as the heartbeats have another number."""

    number: int
    model: str | None  # None to unload.
    drain_seconds: float  # For the present model's requests, which then go back to the queue.


class Refusal(PoolOrder, frozen=True, kw_only=True):
    """Tells a pooled worker that it cannot join: it prints the reason and exits."""

    reason: str
