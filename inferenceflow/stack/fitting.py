"""Fits the stack's models to this machine's GPUs, using their configs and not their weights."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import environ
import huggingface_hub
import psycopg

from billing.errors import DomainError
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpu_assignment import GpuAssignment, models_of, name_workers, place_models
from inferenceflow.stack.hub import with_retries
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.placement import ModelFacts, Placement
from scheduling.catalog.sources import ModelSnapshot, fetch_snapshot, is_folder
from workers import nvidia

_DJANGO_OPTIONS = ("assume_role", "isolation_level", "pool", "server_side_binding")
# Plain SQL, since this runs before Django is loaded and before the database is migrated.
_CURRENT_REVISIONS = """
    SELECT name, repository, revision, context_length
    FROM scheduling_servedmodel model
    JOIN scheduling_modelrevision ON served_model_id = model.id AND is_current
"""


@dataclass(frozen=True, slots=True)
class Registration:
    repository: str
    revision: str
    context_length: int

    def snapshot(self) -> ModelSnapshot:
        revision = None if is_folder(self.repository) else self.revision
        return fetch_snapshot(self.repository, revision)


def fit_to_gpus(
    options: StackOptions, database_url: str, say: Callable[[str], None]
) -> GpuAssignment:
    """Assign GPUs to workers. A model that cannot fit raises before weights are downloaded."""
    if problem := nvidia.driver_problem():
        raise StackError(problem)
    with connect(database_url) as database:
        registered = registrations(database)
    try:
        facts = {
            model: _facts(registration_of(model, registered), model, say)
            for model, asked in models_of(options).items()
            if asked.workers != 0
        }
    except DomainError as error:
        raise StackError(str(error)) from error
    placements = place_models(options, facts)
    for model, placement in placements.items():
        if placement.misfit and not placement.may_fit:
            raise StackError(f"{model.name} does not fit: {placement.misfit}.")
    for model, placement in placements.items():
        if placement.misfit:
            say(f"{model.name} may not fit: {placement.misfit}")
        if placement.workers:
            tokens = placement.context_length
            context = f", with a context of {tokens:,} tokens" if tokens else ""
            say(f"{model.name} gets {describe(placement)}{context}")
    return name_workers(placements)


def describe(placement: Placement) -> str:
    """Describe a placement: `2 workers, on GPU 0+1 and GPU 2+3 (tensor parallel size 2)`."""
    counts = Counter(f"GPU {'+'.join(worker.gpus)}" for worker in placement.workers)
    *others, last = (where if n == 1 else f"{where} (shared by {n})" for where, n in counts.items())
    places = f"{', '.join(others)} and {last}" if others else last
    first = placement.workers[0]
    is_split = f"--tensor-parallel-size={len(first.gpus)}" in first.engine_args
    split = f" (tensor parallel size {len(first.gpus)})" if is_split else ""
    return f"{counts.total()} worker{'s' * (counts.total() > 1)}, on {places}{split}"


def connect(database_url: str) -> psycopg.Connection:
    """Connect to the database, parsing the URL as Django's settings do."""
    try:
        if database_url.partition("://")[0] not in environ.Env.POSTGRES_FAMILY:
            raise ValueError  # Else libpq would try its default server, and warn with the URL.
        url = environ.Env.db_url_config(database_url)
        given = {"dbname": url.get("NAME"), "connect_timeout": 5} | {
            name: url.get(name.upper()) for name in ("user", "password", "host", "port")
        }
        given |= {k: v for k, v in url.get("OPTIONS", {}).items() if k not in _DJANGO_OPTIONS}
        return psycopg.connect(**{name: value for name, value in given.items() if value})
    except ValueError:  # Its text may quote some of the password.
        raise StackError(
            "DATABASE_URL is not valid; write postgres://USER:PASSWORD@HOST/NAME."
        ) from None
    except psycopg.Error as error:
        cause = str(error).strip().partition("\n")[0]
        raise StackError(
            f"PostgreSQL does not answer ({cause}); start it, or correct or unset DATABASE_URL."
        ) from error


def registrations(database: psycopg.Connection) -> dict[str, Registration]:
    """Return each served model's current revision by name; none before the first migration."""
    try:
        rows = database.execute(_CURRENT_REVISIONS).fetchall()
    except psycopg.errors.UndefinedTable:
        database.rollback()
        return {}
    return {name: Registration(*rest) for name, *rest in rows}


def registration_of(model: Model, registered: Mapping[str, Registration]) -> Registration | None:
    found = registered.get(model.name)
    return None if not found or model.replaces(found.repository) else found


def facts_of(snapshot: ModelSnapshot, registration: Registration | None) -> ModelFacts:
    return ModelFacts(
        config=snapshot.config,
        context_length=registration.context_length if registration else snapshot.default_context,
        is_registered=registration is not None,
    )


def _facts(
    registration: Registration | None, model: Model, say: Callable[[str], None]
) -> ModelFacts:
    """Read a model's facts. A registered model must start even while the hub is unreachable."""
    if not registration:
        return facts_of(with_retries(lambda: fetch_snapshot(model.source, None), say), None)
    with contextlib.suppress(DomainError):
        return facts_of(_cached_config(registration) or registration.snapshot(), registration)
    return ModelFacts(context_length=registration.context_length, is_registered=True)


def _cached_config(registration: Registration) -> ModelSnapshot | None:
    repository, revision = registration.repository, registration.revision
    if is_folder(repository):
        return None
    path = huggingface_hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    if not isinstance(path, str):
        return None
    return ModelSnapshot(repository, revision, {"config.json": Path(path).read_text("utf-8")})
