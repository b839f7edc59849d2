"""A rental proposal: a small JSON file, whose digest an operator approves."""

import hashlib
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from billing.errors import DomainError
from billing.money import parse_usd
from scheduling.policy.durations import parse_duration

SHIPPED = Path(__file__).with_name("qwen3-4b-rtx-4090.json")
SHORT_DIGEST = 12
_MAX_BYTES = 2**16
_PINNED_IMAGE = re.compile(r"[a-z0-9][\w./:-]*@sha256:[0-9a-f]{64}", re.ASCII)

# No control characters, which could hide a field from a reviewer at a terminal.
Text = Annotated[str, msgspec.Meta(min_length=1, max_length=1000, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class Proposal(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    purpose: Text
    model: Text
    revision: Text
    context_length: Count
    provider: Literal["runpod"]
    cloud: Literal["community", "secure"]
    gpu_name: Text
    gpu_count: Literal[1]
    disk_gb: Count
    image: Text | None
    duration: Text
    budget_usd: Text

    def __post_init__(self) -> None:
        if not (self.length and self.budget_micro_usd):
            raise DomainError("A proposal's duration and budget_usd are more than zero.")

    @property
    def length(self) -> timedelta:
        return parse_duration(self.duration)

    @property
    def budget_micro_usd(self) -> int:
        return parse_usd(self.budget_usd)

    @property
    def digest(self) -> str:
        """The SHA-256 of the proposal's values, so that a file's layout does not matter."""
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()

    @property
    def pinned_image(self) -> str:
        if not _PINNED_IMAGE.fullmatch(self.image or ""):
            raise DomainError(
                "The image is not pinned by a digest: fill it in with "
                "`experiment propose --image NAME@sha256:DIGEST -o FILE`."
            )
        return str(self.image)

    @property
    def text(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"


def read_proposal(path: Path, *, image: str | None = None) -> Proposal:
    try:
        with path.open("rb") as file:
            fields = msgspec.json.decode(file.read(_MAX_BYTES), type=dict)
        return msgspec.convert(fields | ({"image": image} if image else {}), Proposal)
    except OSError as error:
        raise DomainError(f"The proposal {path} cannot be read ({error.strerror}).") from None
    except (ValueError, RecursionError, DomainError) as error:
        raise DomainError(f"{path} is not a proposal: {str(error).rstrip('.')}.") from None
