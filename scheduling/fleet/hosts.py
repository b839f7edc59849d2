"""Restricted Redis users (ACLs) for untrusted GPU hosts.

PostgreSQL records which users should exist. Redis forgets them when it restarts, and may be down
when one is revoked, so the dispatcher also syncs them on every tick.
"""

import hashlib
import logging
import secrets
from collections.abc import Collection
from typing import cast
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from billing.errors import DomainError
from scheduling.fleet.broker import WorkerBroker, get_broker
from scheduling.models import Host, ServedModel, Worker
from workers.messages import (
    MAX_REPLICAS,
    MAX_SLOTS,
    WAKE_CHANNEL,
    Address,
    Priority,
    claim_key,
    replica_names,
)
from workers.pool_messages import orders_key, reports_key

logger = logging.getLogger(__name__)

_USER_PREFIX = "inferenceflow-host-"


@transaction.atomic
def issue_host(
    name: str,
    model: ServedModel,
    *,
    max_slots: int | None = None,
    replicas: int | None = None,
    pool: Collection[ServedModel] = (),
) -> str:
    """Create or replace the Redis user of host `name`. Returns its URL, which is not stored.

    A host with a `pool` runs pooled workers, which may load any of those models.
    """
    _check_names(name, model, replicas)
    max_slots = settings.HOST_MAX_SLOTS if max_slots is None else max_slots
    if not 1 <= max_slots <= MAX_SLOTS:
        raise DomainError(f"A host may have from 1 to {MAX_SLOTS} slots.", param="max_slots")
    password = secrets.token_hex(32)
    fields = {
        "served_model": model,
        "password_digest": hashlib.sha256(password.encode()).hexdigest(),
        "max_slots": max_slots,
        "replicas": replicas,
        "pool_models": list(dict.fromkeys(each.name for each in (model, *pool))) if pool else None,
        "issued_at": timezone.now(),
    }
    host, _ = Host.objects.update_or_create(name=name, defaults=fields)
    try:
        sync_users(get_broker(), all_hosts())
        get_broker().redis.unlink(*map(claim_key, host.worker_names))
    except redis.ResponseError as error:
        raise DomainError(
            "The workers' Redis cannot create a restricted user: it must be Redis 7 or later, and "
            "the user in WORKER_REDIS_URL must be allowed the ACL command."
        ) from error
    except redis.RedisError:
        logger.warning("Redis cannot be reached; %s gets its user when it is back", name)
    return _url(_user(host), password)


def _check_names(name: str, model: ServedModel, replicas: int | None) -> None:
    if replicas is not None and not 1 <= replicas <= MAX_REPLICAS:
        raise DomainError(f"A host may have from 1 to {MAX_REPLICAS} replicas.", param="replicas")
    names = replica_names(name, replicas)
    try:
        Address(name, model.name)
        Address(names[-1], model.name)
    except ValueError as error:
        raise DomainError(f"{error}.", param="name") from error
    for other in Host.objects.exclude(name=name):
        if shared := set(names).intersection(other.worker_names):
            raise DomainError(f"{min(shared)} is a worker of the host {other}.", param="name")


def revoke_host(name: str) -> bool:
    """Delete a host's Redis user and close its connections. Returns whether the host existed."""
    addresses = [a for host in all_hosts() if host.name == name for a in host.addresses]
    Host.objects.filter(name=name).delete()
    broker = get_broker()
    try:
        sync_users(broker, all_hosts())
        for address in addresses:
            broker.forget(address)
            worker = address.worker
            broker.redis.unlink(claim_key(worker), orders_key(worker), reports_key(worker))
    except redis.RedisError:
        logger.warning("Redis cannot be reached; %s loses its user when it is back", name)
    return bool(addresses)


def all_hosts() -> list[Host]:
    return list(Host.objects.select_related("served_model"))


def workers_of_host(name: str) -> QuerySet[Worker]:
    """The host's workers that have ever connected, or none if there is no such host."""
    host = Host.objects.filter(name=name).first()
    if host is None:
        return Worker.objects.none()
    return Worker.objects.filter(
        name__in=host.worker_names, served_model__name__in=host.model_names
    )


def sync_users(broker: WorkerBroker, hosts: Collection[Host]) -> None:
    """Create a Redis user for each of these hosts, and delete every other host user."""
    wanted = {_user(host): host for host in hosts}
    present = {u for u in cast(list[str], broker.redis.acl_users()) if u.startswith(_USER_PREFIX)}
    if revoked := present - set(wanted):
        broker.redis.acl_deluser(*revoked)  # Closes their connections too.
    database = broker.redis.get_connection_kwargs().get("db") or 0
    for user in set(wanted) - present:
        rules = _rules(wanted[user], database)
        broker.redis.execute_command("ACL", "SETUSER", user, *rules)  # type: ignore[no-untyped-call]


def _user(host: Host) -> str:
    """The host's Redis user name. It changes with the password, so syncing compares only names."""
    serial = hashlib.sha256(host.password_digest.encode()).hexdigest()[:8]
    return f"{_USER_PREFIX}{host.name}-{serial}"


def _rules(host: Host, database: int) -> list[str]:
    """ACL rules: pop its own orders, push its own reports, publish wake-ups and Celery events."""
    queues = " ".join(f"~{a.queue_list(priority)}" for a in host.addresses for priority in Priority)
    reports = " ".join(f"%W~{address.reports}" for address in host.addresses)
    if host.pool_models:
        queues += "".join(f" ~{orders_key(name)}" for name in host.worker_names)
        reports += "".join(f" %W~{reports_key(name)}" for name in host.worker_names)
    claims = " ".join(f"~{claim_key(name)}" for name in host.worker_names)
    return [
        *("reset", "on", f"#{host.password_digest}", "+ping"),
        *([f"+select|{database}"] if database else []),
        f"(+brpop {queues})",
        f"(+lpush {reports})",
        *([f"(+set +expire +del {claims})"] if host.replicas else []),
        f"(+publish &/{database}.celeryev/* &{WAKE_CHANNEL})",
    ]


def _url(user: str, password: str) -> str:
    url = urlsplit(settings.HOST_REDIS_URL or settings.WORKER_REDIS_URL)
    query = urlencode([p for p in parse_qsl(url.query) if p[0] not in ("username", "password")])
    server = url.netloc.rpartition("@")[2]
    return f"{url.scheme}://{user}:{password}@{server}{url.path}?{query}".removesuffix("?")
