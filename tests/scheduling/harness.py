"""The control plane in one process, a step at a time, on real PostgreSQL and Redis.

The test plays the workers, through the same Redis lists as real ones, and moves the clock.
"""

import base64
import itertools
import json
import uuid
from datetime import timedelta

import msgspec
from django.core.files.base import ContentFile
from django.utils import timezone

from scheduling import background
from scheduling.dispatcher.image_leases import wait_until_sent
from scheduling.dispatcher.loop import Dispatcher
from scheduling.files.store import open_file, save_upload
from scheduling.fleet.broker import get_broker
from scheduling.intake.submission import Submission, submit_job
from scheduling.models import Job
from tests.factories import CHAT, chat_line, jsonl
from workers import messages
from workers.messages import Address, Priority, Usage, WorkerState

ORDERS = {
    messages.ASSIGN_TASK: messages.Assignment,
    messages.DISMISS_TASK: messages.Dismissal,
    messages.LEASE_TASK: messages.Lease,
    messages.REVOKE_TASK: messages.Revocation,
}


class Harness:
    def __init__(self):
        self.broker = get_broker()
        self.ahead = timedelta()

    def submit(self, customer, lines, *, endpoint=CHAT, window="24h", admit=True, **options):
        """`lines` is a file's bytes, its lines, or how many to make up."""
        if isinstance(lines, int):
            lines = [chat_line(f"r{n}", max_tokens=100) for n in range(lines)]
        content = ContentFile(lines if isinstance(lines, bytes) else jsonl(lines))
        file = save_upload(customer.tenant, content, filename="batch.jsonl")
        job = submit_job(customer.key, Submission(file.public_id, endpoint, window, **options))
        if admit:
            self.run_background_tasks()
        return fresh(job)

    def run_background_tasks(self):
        waiting = Job.objects.filter(status__in=Job.ACTIVE).exclude(status="in_progress")
        for _ in range(2):  # Admission may leave a job ready to finish.
            for tenant_id, large in itertools.product(
                waiting.values_list("tenant", flat=True), (False, True)
            ):
                background.run_inline(tenant_id, large=large)

    def dispatch(self, *, after=0):
        self.ahead += timedelta(seconds=after)
        dispatcher = Dispatcher(self.broker)
        dispatcher.discover()
        dispatcher.run_passes(now=timezone.now() + self.ahead)
        wait_until_sent()

    def start_worker(self, name="w1", model="tiny", **options):
        worker = FakeWorker(self.broker.redis, Address(name, model), **options)
        worker.beat()
        self.dispatch()
        worker.take()
        if worker.assignment:
            worker.state = WorkerState.READY
            worker.beat()
            self.dispatch()
        return worker

    def run(self, *workers, output_tokens=10):
        """Answer everything that can be leased, then finish the jobs that are done."""
        while True:
            self.dispatch()
            if not sum(worker.answer_all(output_tokens=output_tokens) for worker in workers):
                return self.run_background_tasks()


class FakeWorker:
    def __init__(self, redis, address, slots=8, **heartbeat):
        self.redis, self.address, self.slots, self.extra = redis, address, slots, heartbeat
        self.boot_id, self.sequence = uuid.uuid4().hex, itertools.count(1)
        self.state = WorkerState.LOADING
        self.assignment = self.dismissal = None
        self.held, self.leases, self.revoked = {}, [], []

    def send(self, report):
        data = report if isinstance(report, bytes) else messages.encode(report)
        self.redis.lpush(self.address.reports, data)

    def heartbeat(self):
        return messages.Heartbeat(
            boot_id=self.boot_id,
            sequence=next(self.sequence),
            generation=self.assignment.generation if self.assignment else 0,
            state=self.state,
            engine="simulated",
            hardware="test",
            configured_slots=self.slots,
            slots=self.assignment.slots if self.assignment else self.slots,
            held=list(self.held),
            **self.extra,
        )

    def beat(self, state=None):
        self.state = state or self.state
        self.send(self.heartbeat())

    def take(self):
        """Read the whole queue, and return the requests now held."""
        for priority in Priority:
            while message := self.redis.rpop(self.address.queue_list(priority)):
                task = json.loads(message)
                (argument,), *_ = json.loads(base64.b64decode(task["body"]))
                order = msgspec.json.decode(argument, type=ORDERS[task["headers"]["task"]])
                if order.boot_id == self.boot_id:
                    self._handle(order)
        if any(lease.images for lease in self.leases):  # Threads send those, in any order.
            self.leases.sort(key=lambda lease: lease.id)
        return list(self.held.values())

    def _handle(self, order):
        match order:
            case messages.Assignment():
                self.assignment = order
            case messages.Dismissal():
                self.dismissal = order
            case messages.Revocation():
                self.revoked += order.attempts
            case messages.Lease():
                self.leases.append(order)
                self.held |= {(request.id, request.epoch): request for request in order.requests}

    def result(self, request, *, output_tokens=10, **changes):
        fields = {
            "boot_id": self.boot_id,
            "request_id": request.id,
            "epoch": request.epoch,
            "status_code": 200,
            "body": msgspec.Raw(json.dumps({"answered_by": self.address.worker})),
            "usage": Usage(request.input_tokens, output_tokens),
        }
        return messages.Result(**fields | changes)

    def answer(self, request, **changes):
        self.held.pop((request.id, request.epoch), None)
        self.send(self.result(request, **changes))

    def answer_all(self, **changes):
        requests = self.take()
        for request in requests:
            self.answer(request, **changes)
        self.beat()
        return len(requests)


def fresh(job):
    return Job.objects.select_related("hold").get(pk=job.pk)


def lines_of(file):
    if file is None:
        return []
    with open_file(file) as stream:
        return [json.loads(line) for line in stream.read().decode().splitlines()]
