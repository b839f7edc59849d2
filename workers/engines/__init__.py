"""What a worker asks of an engine."""

from typing import Any, Protocol

from workers.messages import Feature, Lease, LeasedRequest, ModelSpec, Telemetry, Usage

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"

Answer = tuple[dict[str, Any], Usage]  # OpenAI's response, and what it is billed by.


class SetupError(Exception):
    """Starting again cannot help. The message is one sentence that names the cause and the mend."""


class TemporaryError(Exception):
    """The engine did not start, but may on a later try. The message is as for SetupError."""


class RejectedError(Exception):
    """This request cannot be answered; the engine is well. The message goes to the customer."""

    def __init__(self, message: str, *, status_code: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.param = param


class Engine(Protocol):
    """Every method is called on the worker's asyncio loop, and must not block it."""

    async def prepare(self) -> None:
        """Does what needs no model, such as checking arguments. May raise SetupError."""

    async def load(self, model: ModelSpec) -> None:
        """May raise SetupError or TemporaryError."""

    async def answer(self, lease: Lease, request: LeasedRequest) -> Answer:
        """Runs one request, or raises RejectedError. Cancelling the call aborts the request."""

    def features(self) -> list[Feature]:
        """The newer forms of a lease that it can run just now."""

    def is_dead(self) -> bool: ...

    def progress(self) -> float:
        """A number that changes whenever the engine does work, so that a hang can be seen."""

    def telemetry(self) -> Telemetry: ...

    def close(self) -> None:
        """Ends the engine's processes at once, even while it loads."""
