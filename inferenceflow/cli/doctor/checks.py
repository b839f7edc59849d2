"""The result of one check."""

import enum
from dataclasses import dataclass


class Status(enum.StrEnum):
    OK = "ok"
    WARNING = "warn"  # `up` may still work.
    FAILED = "FAIL"


@dataclass(frozen=True, slots=True)
class Check:
    status: Status
    subject: str
    text: str
