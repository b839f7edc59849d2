"""Caches GPU offers and model sizes, so that the capacity planner can recommend an offer."""

import logging

from billing.errors import DomainError
from providers import cache
from providers.discovery import configured
from providers.fit import ModelSize
from scheduling.catalog.sources import ModelSnapshot, fetch_registered
from scheduling.locks import try_task_lock
from scheduling.models import ModelRevision

logger = logging.getLogger(__name__)


def refresh() -> None:
    with try_task_lock("refresh_offers") as acquired:
        if not acquired or not configured():
            return
        cache.refresh_offers()
        for served in ModelRevision.objects.filter(is_current=True):
            if not cache.cached_size(served.repository, served.revision):
                _cache_size(served)


def snapshot_of(served: ModelRevision) -> ModelSnapshot:
    return fetch_registered(served.repository, served.revision)


def size_of(snapshot: ModelSnapshot) -> ModelSize:
    if size := ModelSize.from_config(snapshot.config):
        return size
    raise DomainError(f"The config.json of {snapshot.repository} does not tell the model's size.")


def _cache_size(served: ModelRevision) -> None:
    try:
        cache.cache_size(served.repository, served.revision, size_of(snapshot_of(served)))
    except DomainError as error:
        logger.info("no offer can be named for %s: %s", served, error)
