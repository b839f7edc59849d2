import functools
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import msgspec
import redis
from django.conf import settings
from django.contrib.auth.models import User
from django.core.checks.security.base import check_secret_key
from django.core.management import BaseCommand, CommandParser, call_command
from django.db import OperationalError, close_old_connections, connection
from django.db.models import QuerySet

from billing import tenants
from billing.errors import DomainError
from billing.models import Tenant
from billing.money import MICRO_PER_USD
from inferenceflow.monitoring.health import is_migrated
from inferenceflow.stack import preparation
from inferenceflow.stack.home import Home, write_private
from inferenceflow.stack.hub import with_retries
from inferenceflow.stack.options import Model
from scheduling.catalog.served_models import register_model
from scheduling.catalog.sources import is_folder
from scheduling.fleet.pools import failures_of, paused_names
from scheduling.fleet.workers import live_workers
from scheduling.models import PooledWorker, ServedModel, Worker
from workers.messages import WorkerState

TRIAL_TENANT = "trial"
TRIAL_CREDIT_MICRO_USD = 100 * MICRO_PER_USD

WorkerKey = tuple[str, str]  # The worker's name and its model's name.


class Command(BaseCommand):
    help = "Prepare the local stack's database, then wait for its workers. `up` runs this."
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("request")

    def handle(self, *, request: str, **_: Any) -> None:
        asked = msgspec.json.decode(request, type=preparation.PrepareRequest)
        try:
            _prepare(asked, self._print)
        except DomainError as error:
            self._fail(str(error))
        if asked.is_pooled:
            self._wait_for_pool(set(asked.workers))
            return
        # Rows of the last run can still look ready; the dispatcher has not started yet.
        generations = dict.fromkeys(asked.workers.items(), 0)
        generations |= _generations(Worker.objects.all(), generations)
        self._print(preparation.PREPARED)
        while generations:
            time.sleep(0.1)
            for name, model in _newly_ready(generations):
                del generations[name, model]
                self._print(preparation.WORKER_READY.format(name))

    def _wait_for_pool(self, waiting: set[str]) -> None:
        """A pooled worker is ready once it has loaded a model, or has been told to hold none."""
        earlier_boots = set(PooledWorker.objects.values_list("boot_id", flat=True))
        self._print(preparation.PREPARED)
        while waiting:
            time.sleep(0.1)
            for worker in _placed_workers(waiting, earlier_boots):
                if len(failures := failures_of(worker)) == len(worker.offers):
                    errors = dict.fromkeys(failure.error for failure in failures.values())
                    self._fail(f"{worker} can load none of its models. {' '.join(errors)}")
                if worker.ready_at or not (worker.planned_at and worker.turns):
                    waiting.remove(worker.name)
                    self._print(preparation.WORKER_READY.format(worker.name))

    def _print(self, line: str) -> None:
        self.stdout.write(line)
        self.stdout.flush()

    def _fail(self, sentence: str) -> NoReturn:
        self.stderr.write(" ".join(sentence.split()))
        raise SystemExit(preparation.Preparation.config_error_code)


def _prepare(asked: preparation.PrepareRequest, say: Callable[[str], None]) -> None:
    if asked.is_shared and check_secret_key(None):
        raise DomainError(
            "SECRET_KEY is too weak to serve other machines; unset it, and the stack makes one."
        )
    _check_servers()
    if not is_migrated():
        call_command("migrate", interactive=False, skip_checks=True)
    for model in asked.models:
        with_retries(functools.partial(_register, model), say)
    _ensure_accounts(Home())


def _check_servers() -> None:
    try:
        connection.ensure_connection()
    except OperationalError as error:
        cause = str(error).partition("\n")[0]
        raise DomainError(
            f"PostgreSQL does not answer ({cause}); start it, or correct or unset DATABASE_URL."
        ) from error
    for name in ("REDIS_URL", "WORKER_REDIS_URL"):
        try:
            redis.Redis.from_url(getattr(settings, name), socket_connect_timeout=5).ping()
        except (redis.RedisError, ValueError) as error:
            cause = str(error).rstrip(".")
            raise DomainError(
                f"Redis does not answer ({cause}); start it, or correct or unset {name}."
            ) from error


def _register(model: Model) -> None:
    """Register a model. A known name keeps its pinned revision, unless given another folder."""
    served = ServedModel.objects.filter(name=model.name).first()
    if not served or model.replaces(served.current_revision.repository):
        register_model(model.source, name=model.name, context_length=model.context_length)
    elif model.context_length and model.context_length != served.current_revision.context_length:
        _change_context(served, model.context_length)


def _change_context(served: ServedModel, context_length: int) -> None:
    current = served.current_revision
    is_pinned = not is_folder(current.repository)
    outgrows = served.default_output_limit >= context_length
    register_model(
        current.repository,
        name=served.name,
        revision=current.revision if is_pinned else None,
        tokenizer_revision=current.tokenizer_revision if is_pinned else None,
        context_length=context_length,
        default_output_limit=max(1, context_length // 4) if outgrows else None,
    )


def _ensure_accounts(home: Home) -> None:
    if not User.objects.filter(username=preparation.ADMIN_USER).exists():
        password = home.secret(preparation.ADMIN_PASSWORD)
        User.objects.create_superuser(preparation.ADMIN_USER, password=password)
    key = home.secret_path(preparation.TRIAL_KEY)
    if not (key.exists() and tenants.authenticate(key.read_text().strip())):
        tenant = Tenant.objects.filter(name=TRIAL_TENANT).first() or tenants.create_tenant(
            TRIAL_TENANT, credit_micro_usd=TRIAL_CREDIT_MICRO_USD
        )
        write_private(key, f"{tenants.issue_key(tenant, name='client.env')}\n")


def _placed_workers(names: Collection[str], earlier_boots: Collection[str]) -> list[PooledWorker]:
    started = PooledWorker.objects.filter(name__in=names).exclude(boot_id__in=earlier_boots)
    try:
        workers = list(started)
        paused = paused_names(workers)  # The operator must be able to start the stack to resume it.
    except OperationalError:  # PostgreSQL is being started again.
        close_old_connections()
        return []
    return [worker for worker in workers if worker.planned_at or worker.name in paused]


def _newly_ready(generations: Mapping[WorkerKey, int]) -> list[WorkerKey]:
    try:
        # Paused ones count too: the operator must be able to start the stack to resume them.
        ready = _generations(live_workers().filter(state=WorkerState.READY), generations)
    except OperationalError:  # PostgreSQL is being started again.
        close_old_connections()
        return []
    return [key for key, generation in ready.items() if generation > generations[key]]


def _generations(workers: QuerySet[Worker], keys: Collection[WorkerKey]) -> dict[WorkerKey, int]:
    rows = workers.values_list("name", "served_model__name", "generation")
    return {(name, model): generation for name, model, generation in rows if (name, model) in keys}
