"""The interface between the worker and an inference engine."""

from typing import Any, Protocol, Self

from workers.messages import (
    MAX_REPORT_BYTES,
    Feature,
    Lease,
    LeasedRequest,
    ModelSpec,
    Telemetry,
    Usage,
)

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
RESPONSES = "/v1/responses"
SCORE = "/v1/score"

Answer = tuple[dict[str, Any], Usage]  # OpenAI's response, and the usage to bill.


class SetupError(Exception):
    """A restart cannot help. The message is one sentence that names the cause and the fix."""


class TemporaryError(Exception):
    """The engine did not start, but may on a later try. The message is as for SetupError."""


class RejectedError(Exception):
    """The request failed, but the engine is healthy. The message goes to the customer."""

    def __init__(self, message: str, *, status_code: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.param = param

    @classmethod
    def too_large(cls) -> Self:
        return cls(
            f"The response is larger than {MAX_REPORT_BYTES // 2**20} MB: "
            "ask for fewer choices, tokens or logprobs."
        )


class PostponedError(Exception):
    """The engine cannot run the request now, so it waits for a slot again."""


class UnavailableError(Exception):
    """This worker cannot run the request, but another may. It is given back."""


class Engine(Protocol):
    """An inference engine. Every method runs on the worker's asyncio loop and must not block it."""

    async def prepare(self) -> None:
        """Does the setup that needs no model, such as checking arguments. May raise SetupError."""

    async def load(self, model: ModelSpec) -> None:
        """Loads the model. May raise SetupError or TemporaryError."""

    async def answer(self, lease: Lease, request: LeasedRequest) -> Answer:
        """Runs one request, or raises RejectedError. Cancelling the call aborts the request."""

    def room(self) -> int:
        """The most requests that it can run at once just now, whatever the worker's slots."""

    def features(self) -> list[Feature]:
        """The optional forms of a lease that the engine currently supports."""

    def is_dead(self) -> bool: ...

    def progress(self) -> float:
        """A number that changes whenever the engine does work, for hang detection."""

    def telemetry(self) -> Telemetry: ...

    def close(self) -> None:
        """Kills the engine's processes, even while it loads."""
