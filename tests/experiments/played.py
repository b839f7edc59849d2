"""Runs that the test's own worker answers, in one process."""

import io
import itertools
import json

import msgspec
from django.core.management import call_command

from experiments.records.corpus import Corpus
from experiments.runs import plans, sessions, worker_set
from workers.messages import Timing


def experiment(*arguments):
    out = io.StringIO()
    call_command("experiment", *map(str, arguments), stdout=out, stderr=io.StringIO())
    return out.getvalue()


def experiment_json(*arguments):
    return json.loads(experiment(*arguments, "--json"))


class Lab:
    def __init__(self, harness, model):
        self.harness, self.model = harness, model
        self.clock = itertools.count()

    def begin(self, name, policy="fixed", **corpus):
        plan = plans.RunPlan(name=name, policy=policy, corpus=Corpus(**{"requests": 4} | corpus))
        run = plans.store_run(plan, worker_set.find_workers(self.model.current_revision))
        sessions.begin(run)
        plans.submit(run)
        self.harness.run_background_tasks()
        return run

    def answer(self, worker, *, at_once=False):
        """Everything that is leased to it, each in a microsecond."""
        requests = worker.take()
        for request in requests:
            output = json.loads(bytes(request.body))["max_tokens"]
            usage = {"prompt_tokens": request.input_tokens, "completion_tokens": output}
            start = 0 if at_once else next(self.clock) / 1e6
            worker.answer(
                request,
                output_tokens=output,
                body=msgspec.Raw(json.dumps({"usage": usage})),
                timing=Timing(0, start, start + 0.9e-6),
            )
        worker.beat()
        self.harness.dispatch()
        return len(requests)

    def finish(self, run, worker, **options):
        self.harness.dispatch()
        while self.answer(worker, **options):
            pass
        self.harness.run_background_tasks()
        sessions.clean_up_abandoned_runs()
        return plans.get_run(run.name)

    def run(self, name, worker, policy="fixed", **corpus):
        return self.finish(self.begin(name, policy, **corpus), worker)
