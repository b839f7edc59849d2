"""The wire protocol between the control plane and a GPU worker.

Orders are Celery tasks on the worker's own queue. Reports are plain JSON in the worker's own Redis
list, so that a host can send data but never name a task.

A worker generates a `boot_id` when it starts and sends heartbeats. The control plane answers a new
id with an `Assignment`, and resends it for as long as the heartbeats disagree with it.

New fields need defaults, and unknown fields are ignored, so that the previous release's workers
keep working. A new form of an order goes only to workers that announce its `Feature`. Any other
change must raise `VERSION`.
"""

import enum
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final, Self

import msgspec

VERSION: Final = 1
OLDEST_VERSION: Final = 1

HEARTBEAT_SECONDS: Final = 1.0
MAX_REPORT_BYTES: Final = 32 * 1024 * 1024
MAX_STOP_STRINGS: Final = 64
MAX_SLOTS: Final = 4096
MAX_PREFETCH: Final = 4096
MAX_REPLICAS: Final = 256
MAX_ADAPTER_RANK: Final = 512
MAX_LISTED_ADAPTERS: Final = 256
ADAPTER_CONFIG: Final = "adapter_config.json"
ADAPTER_WEIGHTS: Final = "adapter_model.safetensors"
SETUP_SEPARATOR: Final = ", setup "
MAX_GPU_BYTES: Final = 2**50
MAX_GPU_WATTS: Final = 10**6

# Celery task names. Each task takes one argument: its order, as JSON text. Send it with
# `queue=kombu.Queue(address.queue, no_declare=True)`: given only an empty exchange and a routing
# key, Celery uses its default queue.
ASSIGN_TASK: Final = "workers.assign"
DISMISS_TASK: Final = "workers.dismiss"
LEASE_TASK: Final = "workers.run_lease"
REVOKE_TASK: Final = "workers.revoke"

# Publishing here wakes the dispatchers. It is only a hint: they also wake on a timer.
WAKE_CHANNEL: Final = "inferenceflow:wake"
ORDERS_PREFIX: Final = "inferenceflow:orders:"
REPORTS_PREFIX: Final = "inferenceflow:reports:"
CLAIMS_PREFIX: Final = "inferenceflow:claims:"

WORKER_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
MODEL_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,199}")

# Reports come from hosts that are not trusted, so every value in them is bounded.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Serial = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
SlotCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_SLOTS)]
Total = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e13)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=MAX_GPU_BYTES)]
Label = Annotated[str, msgspec.Meta(max_length=200, pattern=r"\A[ -~]*\Z")]
Attempt = tuple[Serial, Count]  # A request's id and epoch.


class Priority(enum.IntEnum):
    """Message priorities, one for each of kombu's four Redis lists. Lower goes first."""

    CONTROL = 0  # Every order but a lease. Taken even when no slot is free.
    PROMISE = 3
    URGENT = 6
    NORMAL = 9


class Wake(enum.Enum):
    """The messages that wake the dispatchers. An unknown one counts as RESULTS."""

    RESULTS = b""
    FREE_SLOTS = b"free"  # Results, and the worker has run out of prefetched or of all requests.
    STATE_CHANGE = b"news"  # A job or a worker changed state.


class Feature(enum.StrEnum):
    """Optional parts of the protocol, which a worker announces in its heartbeats."""

    PREFETCH = "prefetch"  # `Assignment.prefetch`.
    SCORES = "scores"  # Leases of /v1/score and /v1/rerank.
    ADAPTERS = "adapters"  # `Lease.adapter`, `Assignment.adapter_rank` and `Dismissal.reload`.
    IMAGES = "images"  # `Lease.images`.
    TOKEN_IDS = "token_ids"  # `Lease.token_ids`.
    # Its engine is verified to produce the same token ids, so the prompt text can be omitted.
    TEXTLESS_CHAT = "textless_chat"
    TEXTLESS_COMPLETIONS = "textless_completions"
    TEXTLESS_EMBEDDINGS = "textless_embeddings"


TEXTLESS_FEATURES: Final = {
    "/v1/chat/completions": Feature.TEXTLESS_CHAT,
    "/v1/completions": Feature.TEXTLESS_COMPLETIONS,
    "/v1/embeddings": Feature.TEXTLESS_EMBEDDINGS,
}
PROMPT_FIELDS: Final = frozenset({"messages", "prompt", "input"})
# With any of these, vLLM or its parsers read the prompt's text.
_FIELDS_THAT_NEED_TEXT = ("tools", "echo", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, slots=True)
class Address:
    """The Redis keys of one worker."""

    worker: str
    model: str

    def __post_init__(self) -> None:
        if not WORKER_NAME.fullmatch(self.worker):
            raise ValueError(
                f"{self.worker!r} cannot name a worker: use up to 63 letters, digits and . _ -"
            )
        if not MODEL_NAME.fullmatch(self.model):
            raise ValueError(
                f"{self.model!r} cannot name a model: use up to 200 letters, digits and . _ : / -"
            )

    @classmethod
    def of_reports(cls, key: str) -> Self:
        worker, _, model = key.removeprefix(REPORTS_PREFIX).partition(":")
        return cls(worker, model)

    @property
    def reports(self) -> str:
        """The list of reports: the worker pushes on the left, the dispatcher pops on the right."""
        return f"{REPORTS_PREFIX}{self.worker}:{self.model}"

    @property
    def queue(self) -> str:
        return f"{ORDERS_PREFIX}{self.worker}:{self.model}"

    def queue_list(self, priority: Priority) -> str:
        """The Redis list in which kombu keeps the queue's messages of one priority."""
        return f"{self.queue}\x06\x16{priority.value}" if priority else self.queue


def replica_names(host: str, replicas: int | None) -> list[str]:
    """The names of a host's workers: `gpu.1`, `gpu.2` and so on, or its own without replicas."""
    return [f"{host}.{number}" for number in range(1, replicas + 1)] if replicas else [host]


def claim_key(worker: str) -> str:
    """The Redis key that a running replica holds, so that no other takes its name."""
    return f"{CLAIMS_PREFIX}{worker}"


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    repository: str  # A Hugging Face name, or the absolute path of a folder.
    revision: str
    tokenizer_revision: str
    context_length: int
    embedding_size: int | None = None  # None unless it gives embeddings.
    scores_pairs: bool = False  # A cross-encoder.
    sees_images: bool = False
    # vLLM's names. The operator's engine arguments override them.
    tool_parser: str | None = "hermes"  # None if only forced calls can be read.
    reasoning_parser: str | None = None
    tokenizer_mode: str = "auto"
    thinks_unasked: bool | None = None  # The chat template's default. None if it has no switch.
    adapter_rank: int | msgspec.UnsetType = msgspec.UNSET  # Set by the worker; see `Assignment`.


class AdapterSpec(msgspec.Struct, frozen=True, kw_only=True):
    """One revision of a LoRA adapter."""

    id: int
    name: str
    repository: str  # As a model's.
    revision: str


def adapter_digest(folder: Path) -> str:
    """The revision of an adapter's folder. Retrained weights have the same size, so all is read."""
    digest = hashlib.sha256()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"local-{digest.hexdigest()[:16]}"


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """A message to a worker, which ignores it if `boot_id` is not its own."""

    version: int = VERSION
    boot_id: str


class Assignment(Order, frozen=True, kw_only=True):
    """The model to load and the concurrency to run at. The model never changes within a boot."""

    generation: int
    model: ModelSpec
    slots: int
    prefetch: int | msgspec.UnsetType = msgspec.UNSET  # Requests to hold beyond its slots.
    # The highest rank of the model's adapters. Only the first assignment's is used.
    adapter_rank: int | msgspec.UnsetType = msgspec.UNSET


class Dismissal(Order, frozen=True, kw_only=True):
    """Tells a worker that this boot is rejected: it prints the reason and exits."""

    reason: str
    restart: bool = False  # Whether a restart would be accepted.
    reload: bool | msgspec.UnsetType = msgspec.UNSET  # Drain first, and then restart by itself.


class TokenIds(msgspec.Struct, frozen=True, array_like=True):
    """A request's prompts as token ids. It is stored and sent as MessagePack."""

    shared: int  # The first prompt starts with this many ids of a shared prefix.
    rest: list[list[int]]


class LeasedRequest(msgspec.Struct, frozen=True, array_like=True):
    id: int
    epoch: int
    input_tokens: int  # Counted by the control plane, with the model's own tokenizer.
    body: msgspec.Raw  # Allow-listed fields only, with any output limit in `max_tokens`.


class Lease(Order, frozen=True, kw_only=True):
    id: int
    job: str  # The batch's public id, for logs.
    endpoint: str
    priority: Priority
    cache_salt: str
    requests: list[LeasedRequest]
    # By request id: its `TokenIds`, and the key of its prefix. Both are MessagePack.
    token_ids: dict[int, tuple[bytes, int | None]] | msgspec.UnsetType = msgspec.UNSET
    prefixes: dict[int, bytes] | msgspec.UnsetType = msgspec.UNSET
    # A `data:` URL for each URL by which the requests' `image_url` parts name a stored image.
    images: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    adapter: AdapterSpec | msgspec.UnsetType = msgspec.UNSET

    def prompts_of(self, request: LeasedRequest) -> list[list[int]] | None:
        """The token ids of each of the request's prompts, if they were sent."""
        if not self.token_ids or request.id not in self.token_ids:
            return None
        packed, prefix_id = self.token_ids[request.id]
        ids = _token_ids_decoder.decode(packed)
        if self.prefixes and prefix_id is not None:
            ids.rest[0][:0] = msgspec.msgpack.decode(self.prefixes[prefix_id])[: ids.shared]
        return ids.rest


class Revocation(Order, frozen=True, kw_only=True):
    """Tells a worker to abort these attempts and report nothing for them."""

    attempts: list[Attempt]


class Usage(msgspec.Struct, frozen=True, array_like=True):
    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_tokens: Count = 0
    reasoning_tokens: Count = 0


class Timing(msgspec.Struct, frozen=True, array_like=True):
    """A request's timestamps, in seconds on the worker's monotonic clock."""

    taken: Amount  # Its lease left Redis.
    started: Amount  # It entered the engine.
    finished: Amount


class Report(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower):
    version: Count = VERSION
    boot_id: Label


class Result(Report, frozen=True, kw_only=True):
    """One request's outcome. It is pushed before any heartbeat that no longer lists the request."""

    request_id: Serial
    epoch: Count
    status_code: Annotated[int, msgspec.Meta(ge=200, le=599)]
    body: msgspec.Raw  # OpenAI's response, or its error shape when the status is not 200.
    usage: Usage = Usage()
    timing: Timing | None = None


class WorkerState(enum.StrEnum):
    LOADING = "loading"  # Waiting for its assignment, or starting the engine.
    READY = "ready"
    STANDBY = "standby"  # Its server is down, in use by others, or outside its hours.
    DRAINING = "draining"  # Takes no more leases, and finishes what it holds.
    STOPPED = "stopped"  # The last heartbeat of an orderly stop.
    CRASHED = "crashed"  # The last heartbeat after the engine died or hung.


class Counters(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Cumulative totals since the engine became ready, so that a lost heartbeat loses nothing."""

    seconds: Amount  # By the worker's monotonic clock.
    busy_seconds: Amount | None = None  # With at least one request in the engine.
    overlap_seconds: Amount | None = None  # With at least two.
    request_seconds: Amount | None = None  # The integral of the requests in the engine.
    steps: Amount | None = None  # Engine iterations that produced tokens.
    input_tokens: Total | None = None  # Prompt tokens computed, so without cache hits.
    cached_tokens: Total | None = None
    output_tokens: Total | None = None  # Counted as they are generated.
    preemptions: Total | None = None


def machine_of(hardware: str) -> str:
    """A heartbeat's `hardware` label, without the digest of the engine's version and arguments."""
    return hardware.partition(SETUP_SEPARATOR)[0]


class OwnArguments(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The facts about the operator's vLLM arguments that validation depends on."""

    tool_parser: bool = False
    chat_template: bool = False
    thinks_by_default: bool | None = None


class Telemetry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Engine and GPU metrics. A missing measurement is None, never 0."""

    in_flight: Count | None = None  # Requests. The engine counts sequences, `n` to a request.
    running: Count | None = None
    waiting: Count | None = None
    kv_usage: Fraction | None = None
    kv_tokens: Total | None = None  # The size of the KV cache.
    kv_block_tokens: Count | None = None  # What a prefix cache hit is rounded to, if it has one.
    gpu_utilization: Fraction | None = None
    gpu_memory_used_bytes: Bytes | None = None
    gpu_memory_total_bytes: Bytes | None = None
    gpu_power_watts: Annotated[float, msgspec.Meta(ge=0, le=MAX_GPU_WATTS)] | None = None
    counters: Counters | None = None
    own_arguments: OwnArguments | None = None
    usable_slots: SlotCount | None = None  # Only from an engine that shares its machine.
    # The highest rank of an adapter that it can run, and the ids of those that it cannot get.
    adapter_rank: Count | None = None
    missing_adapters: Annotated[list[Serial], msgspec.Meta(max_length=MAX_LISTED_ADAPTERS)] = []


class Heartbeat(Report, frozen=True, kw_only=True):
    sequence: Serial  # Increases within a boot, so that a late heartbeat can be detected.
    generation: Count  # From the assignment; 0 before it.
    state: WorkerState
    engine: Label  # "vllm", "server" or "simulated".
    hardware: Label
    configured_slots: SlotCount  # The number that it was started with.
    slots: SlotCount  # Its current limit.
    # Every unfinished request that it has taken, in the engine or waiting for a slot.
    held: Annotated[list[Attempt], msgspec.Meta(max_length=4 * MAX_SLOTS)]
    revision: Label | None = None  # Set when the operator asked for one revision of the model.
    most_slots: SlotCount | None = None  # The cap on adaptive slots, if above the configured ones.
    telemetry: Telemetry = Telemetry()
    features: Annotated[list[Label], msgspec.Meta(max_length=32)] = []


_encoder = msgspec.json.Encoder()
_report_decoder: msgspec.json.Decoder[Result | Heartbeat] = msgspec.json.Decoder(Result | Heartbeat)
_token_ids_decoder = msgspec.msgpack.Decoder(TokenIds)
_fields_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


def without_prompt_text(body: msgspec.Raw) -> msgspec.Raw:
    """The body without its prompt, for a worker with token ids, unless vLLM needs the text."""
    fields = _fields_decoder.decode(body)
    if not fields.keys().isdisjoint(_FIELDS_THAT_NEED_TEXT):
        return body
    return msgspec.Raw(_encoder.encode({k: v for k, v in fields.items() if k not in PROMPT_FIELDS}))


def encode(message: Order | Report) -> bytes:
    return _encoder.encode(message)


def decode_report(data: bytes) -> Result | Heartbeat:
    """Decodes a report. Raises ValueError if it is malformed."""
    try:
        return _report_decoder.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError("not a report") from error


def error_body(
    message: str, *, status_code: int, code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    """An error in OpenAI's shape, shared by the API, validation and the engines."""
    kind = "server_error" if status_code >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
