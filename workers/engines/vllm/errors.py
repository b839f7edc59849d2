"""Turns vLLM's start-up errors into one sentence of advice, and tells which to retry."""

import contextlib
import json
import re
import signal
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from workers.engines import SetupError, TemporaryError

_MAX_CHAIN_LENGTH = 20
_NO_ERROR = "one of its processes ended without an error message"
_DOWNLOAD_FAILED = (
    r"LocalEntryNotFoundError|(Connect|Connection|Read|RemoteProtocol|Proxy|ChunkedEncoding)Error"
    r"|ConnectionResetError|(Connect|Read)Timeout|IncompleteRead|Consistency check failed"
    r"|CAS (service|Client) [eE]rror|(429|5\d\d) (Client|Server) Error|error '(429|5\d\d) "
    r"|couldn't connect to"
)
# A pattern in the error's text, the exception to raise, and the advice. The first match wins.
_CAUSES: tuple[tuple[str, type[SetupError | TemporaryError], str], ...] = (
    (
        r"GatedRepoError|RepositoryNotFoundError|gated repo",
        SetupError,
        "accept the model's terms on Hugging Face, and set HF_TOKEN on this host",
    ),
    (r"No space left on device", SetupError, "free some disk space, or set HF_HOME to more"),
    (r"OfflineModeIsEnabled|HF_HUB_OFFLINE", SetupError, "download it, or unset HF_HUB_OFFLINE"),
    (
        r"Free memory on device|Error in memory profiling|busy or unavailable"
        r"|Available memory on node",
        TemporaryError,
        "end what else holds the memory, or lower --gpu-memory-utilization",
    ),
    (_DOWNLOAD_FAILED, TemporaryError, "the download failed, so check the network"),
    (
        r"larger than the available KV cache|No available memory for the cache|out of memory",
        SetupError,
        "give it a smaller --context-length or more GPUs (`inferenceflow doctor` shows what fits)",
    ),
    (r"ended by SIGKILL", TemporaryError, "check that the machine has enough RAM"),
    (_NO_ERROR, TemporaryError, "check the log above, and that the machine has enough RAM"),
    (r"Failed to find C compiler|Python\.h", SetupError, "install gcc and Python's headers"),
    (r"\bnvcc\b", SetupError, "run `vllm download-kernels`, or install the CUDA toolkit"),
    (r"", SetupError, "check the log above and the engine arguments"),
)


def summary(error: BaseException) -> str:
    """The error's first sentence, without the preamble of pydantic or of vLLM's executor."""
    text = " ".join(str(error).split()).rpartition("Value error, ")[2]
    text = text.removeprefix("Worker failed with error '")
    return text.partition(". ")[0][:300].rstrip(".") or type(error).__name__


@dataclass(frozen=True, slots=True)
class Failure:
    """The cause of a failed load, in a form that a child process can save for the worker."""

    summary: str
    details: str  # The type and the message of the error, and of those that led to it.

    @classmethod
    def of(cls, error: BaseException) -> Self:
        chain = list(_chain(error))
        details = "\n".join(f"{type(each).__name__}: {each}" for each in chain)
        if killed := re.search(r"Failed core proc\(s\): \{.*: -(\d+)", details):
            return cls(f"its process was ended by {signal.Signals(int(killed[1])).name}", details)
        # These only say that a child failed. Had it raised an error, that would have been saved.
        if re.match(r"(Engine core|WorkerProc) initialization failed", str(error)):
            return cls(_NO_ERROR, details)
        return cls(summary(error), details)

    def save(self, path: Path) -> None:
        """Writes the file unless it exists: later errors only repeat that a child failed."""
        with contextlib.suppress(OSError), path.open("x") as file:
            json.dump(asdict(self), file)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            return cls(**json.loads(path.read_text()))
        except (OSError, ValueError):
            return None

    def as_error(self, repository: str) -> SetupError | TemporaryError:
        text = f"{self.summary}\n{self.details}"
        kind, advice = next(
            (kind, advice) for pattern, kind, advice in _CAUSES if re.search(pattern, text)
        )
        return kind(f"vLLM cannot load {repository} ({self.summary}): {advice}.")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CHAIN_LENGTH):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__
