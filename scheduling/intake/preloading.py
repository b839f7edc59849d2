"""Loading the tokenizers of running models beforehand, so that no file waits for that."""

from scheduling.catalog.served_models import endpoints_of
from scheduling.intake.token_counter import TokenCounter
from scheduling.models import ModelRevision
from workers.messages import WorkerState

_MOST_PRELOADED = 2  # A large vocabulary takes hundreds of megabytes in each process.
_seen: set[int] = set()


def preload_tokenizers() -> None:
    """Each is loaded once, so that it never pushes out one that files have asked for since."""
    running = ModelRevision.objects.filter(is_current=True, workers__state=WorkerState.READY)
    for revision in running.distinct().order_by("-pk")[:_MOST_PRELOADED]:
        if revision.pk not in _seen:
            TokenCounter(revision, endpoints_of(revision)[0])
            _seen.add(revision.pk)
