"""Preload the tokenizers of running models, so that no validation waits for one to load."""

from scheduling.catalog.served_models import endpoints_of
from scheduling.intake.token_counter import TokenCounter
from scheduling.models import ModelRevision
from workers.messages import WorkerState

_MAX_PRELOADED = 2  # A large vocabulary takes hundreds of megabytes in each process.
_preloaded: set[int] = set()


def preload_tokenizers() -> None:
    """Load each tokenizer at most once, so that preloading never evicts one that jobs use."""
    running = ModelRevision.objects.filter(is_current=True, workers__state=WorkerState.READY)
    for revision in running.distinct().order_by("-pk")[:_MAX_PRELOADED]:
        if revision.pk not in _preloaded:
            TokenCounter(revision, endpoints_of(revision)[0])
            _preloaded.add(revision.pk)
