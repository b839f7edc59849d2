"""The control plane's side of the wire, played by a test against one real worker process."""

import itertools
import json
import subprocess
import sys
import time
import uuid

import kombu
import msgspec
import redis
from celery import Celery

from workers import messages
from workers.engines import CHAT
from workers.messages import Heartbeat, Priority, Result
from workers.redis_urls import broker_url

MODEL = messages.ModelSpec(
    name="tiny", repository="org/tiny", revision="a1", tokenizer_revision="a1", context_length=10**6
)
SALT = "salt-that-is-secret"


def chat(text="Hello", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 8, **fields}


def lasting(tokens, text="Hello"):
    return chat(text, max_tokens=tokens, ignore_eos=True)


def make_lease(bodies, *, boot_id="boot", priority=Priority.NORMAL, endpoint=CHAT):
    """`bodies` maps request ids to bodies. Every epoch is 1."""
    return messages.Lease(
        boot_id=boot_id,
        id=min(bodies),
        job="batch_1",
        endpoint=endpoint,
        priority=priority,
        cache_salt=SALT,
        requests=[
            messages.LeasedRequest(number, 1, 5, msgspec.Raw(json.dumps(body)))
            for number, body in bodies.items()
        ],
    )


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return outcome


class ControlPlane:
    def __init__(self, url, log_path, name=None):
        self.url = url
        self.log_path = log_path
        self.address = messages.Address(name or f"w{uuid.uuid4().hex[:8]}", MODEL.name)
        self.redis = redis.Redis.from_url(url)
        self.celery = Celery(broker=broker_url(url), fixups=[], set_as_current=False)
        self.reports = []
        self._ids = itertools.count(1)

    def start(self, *flags, url=None, program=(sys.executable, "-m", "workers"), **options):
        names = ["--name", self.address.worker, "--model", self.address.model]
        command = [*program, "--redis-url", url or self.url, *names, *flags]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        self.boot_id = self.await_state("loading").boot_id

    def close(self):
        self.process.kill()
        self.process.wait()
        self.celery.close()
        self.redis.close()
        print(self.log)

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def results(self):
        return [report for report in self.read() if isinstance(report, Result)]

    @property
    def heartbeats(self):
        return [report for report in self.read() if isinstance(report, Heartbeat)]

    def read(self):
        while popped := self.redis.rpop(self.address.reports, 1000):
            self.reports += map(messages.decode_report, popped)
        return self.reports

    def queued(self, priority=Priority.NORMAL):
        return self.redis.llen(self.address.queue_list(priority))

    def send(self, task, order, priority=Priority.CONTROL):
        self.celery.send_task(
            task,
            args=[order if isinstance(order, str) else messages.encode(order).decode()],
            queue=kombu.Queue(self.address.queue, no_declare=True),
            priority=int(priority),
            argsrepr="(order)",
        )

    def assign(self, slots=None, model=MODEL):
        slots = self.heartbeats[-1].configured_slots if slots is None else slots
        order = messages.Assignment(boot_id=self.boot_id, generation=7, model=model, slots=slots)
        self.send(messages.ASSIGN_TASK, order)

    def lease(self, *bodies, priority=Priority.NORMAL, **options):
        """Returns the new requests' ids."""
        numbered = {next(self._ids): body for body in bodies}
        lease = make_lease(numbered, priority=priority, **{"boot_id": self.boot_id, **options})
        self.send(messages.LEASE_TASK, lease, priority)
        return list(numbered)

    def revoke(self, *ids):
        order = messages.Revocation(boot_id=self.boot_id, attempts=[(each, 1) for each in ids])
        self.send(messages.REVOKE_TASK, order)

    def await_heartbeat(self, condition, seconds=30):
        def latest():
            return next((beat for beat in self.heartbeats[-1:] if condition(beat)), None)

        return wait_until(latest, seconds)

    def await_state(self, state, seconds=30):
        return self.await_heartbeat(lambda beat: beat.state == state, seconds)

    def await_held(self, *ids):
        return self.await_heartbeat(lambda beat: sorted(beat.held) == [(each, 1) for each in ids])

    def await_results(self, count, seconds=30):
        wait_until(lambda: len(self.results) >= count, seconds)
        return self.results

    def await_exit(self):
        return self.process.wait(30)
