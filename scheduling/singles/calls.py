"""What a customer asks for in one call."""

import hashlib
import json
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from billing.models import ApiKey

LONGEST_WAIT = timedelta(minutes=10)  # The SDK's own timeout.


@dataclass(frozen=True, kw_only=True)
class Call:
    api_key: ApiKey
    endpoint: str
    model: str
    body: dict[str, Any]  # As a line's body, without the model.
    background: bool = False
    flex: bool = False
    window: timedelta | None = None  # For a background response. None is the soonest.
    store: bool = False  # Keep the answer for `RETENTION_DAYS`.
    echoed: str = ""  # JSON: the parameters that a Response repeats.
    idempotency_key: str = ""
    retry_count: int | None = None  # How often an OpenAI SDK has sent this call before.

    @cached_property
    def digest(self) -> bytes:
        asked = [self.endpoint, self.model, self.background, self.body]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).digest()
