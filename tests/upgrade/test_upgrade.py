"""A release's data under today's control plane, with today's workers and with the release's own."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from inferenceflow.stack.home import Home, write_private
from inferenceflow.stack.preparation import TRIAL_KEY
from inferenceflow.stack.process import Process
from inferenceflow.stack.redis import Redis
from inferenceflow.stack.services import PYTHON
from tests.stacks import simulated_stack
from tests.system.running import FINAL, Running
from tests.upgrade.recordings import RECORDINGS
from tests.waiting import wait_until

WORKERS = {"local-1": "tiny", "local-2": "encoder"}
TERMS = ("deadline_at", "first_prediction")
# Long enough to be a shared prefix, which today's workers are sent only once.
INSTRUCTION = "Say what the following text is about, in a few plain words, and nothing else. " * 3


class Upgraded(Running):
    """Today's stack, with no workers yet, started on what the release left."""

    def __init__(self, recording, stack, seconds_moved):
        super().__init__(stack)
        self.recording, self.facts, self.seconds_moved = recording, recording.facts, seconds_moved

    def batch(self, name):
        return self.client.batches.retrieve(self.facts["stopped"]["batches"][name]["id"])

    def as_recorded(self, value, like):
        """With its times moved back, and without the fields that the release did not have."""
        if not (isinstance(value, dict) and isinstance(like, dict)):
            return value
        return {
            key: value[key] - self.seconds_moved
            if key.endswith(("_at", "_by")) and value[key]
            else self.as_recorded(value[key], like[key])
            for key in like
        }

    @contextlib.contextmanager
    def workers(self, *, released):
        env = {**os.environ, "WORKER_REDIS_URL": self.stack.env["REDIS_URL"]}
        if released:
            env["PYTHONPATH"] = str(self.recording.path)
            where = [sys.executable, "-P", "-c", "import workers; print(workers.__file__)"]
            assert subprocess.check_output(where, env=env, text=True).startswith(env["PYTHONPATH"])
        engine = ["--engine=simulated", f"--simulated-speed={self.facts['simulated_speed']}"]
        with contextlib.ExitStack() as running:
            processes = []
            for name, model in WORKERS.items():
                command = [*PYTHON, "workers", f"--name={name}", f"--model={model}", *engine]
                process = Process(name, command, logs=self.stack.home.logs, env=env)
                processes.append(running.enter_context(process))
            ready = "SELECT FROM scheduling_worker WHERE generation = 2 AND state = 'ready'"
            assert wait_until(lambda: len(self.query(ready)) == len(processes), 120)
            yield
            for process in processes:
                assert process.exit_code is None
                assert " ERROR " not in process.log.read_text()


@pytest.fixture(params=RECORDINGS, ids=str)
def upgraded(request, database_url, tmp_path):
    recording, home = request.param, Home(tmp_path / "home")
    recording.restore_files(home.path)
    write_private(home.secret_path(TRIAL_KEY), recording.facts["api_key"])
    url, seconds_moved = recording.restore_database(database_url)
    with Redis(tmp_path, logs=tmp_path) as redis:
        recording.restore_reports(redis.url)
        env = {"DATABASE_URL": url, "REDIS_URL": redis.url}
        with simulated_stack(home.path, workers=0, model=None, env=env) as stack:
            yield Upgraded(recording, stack, seconds_moved)


def answers(text):
    """Each line's outcome, without the ids and times that differ from run to run."""
    found = {}
    for line in map(json.loads, text.splitlines()):
        body = line["response"]["body"]
        parts = body.get("choices") or body.get("data") or [o["content"] for o in body["output"]]
        found[line["custom_id"]] = (parts, body["usage"]["total_tokens"])
    return found


def bill(batch):
    usage, extension = batch["usage"] or {}, batch["inferenceflow"]
    return {
        "status": batch["status"],
        "counts": batch["request_counts"],
        "tokens": (usage.get("input_tokens"), usage.get("output_tokens")),
        "money": (extension["cost_micro_usd"], extension["held_micro_usd"]),
    }


def assert_ended_jobs_are_unchanged(upgraded):
    stopped = upgraded.facts["stopped"]
    assert upgraded.stack.api_key == upgraded.facts["api_key"]
    for name, batch in stopped["batches"].items():
        if batch["status"] in FINAL:
            assert upgraded.as_recorded(upgraded.batch(name).to_dict(), batch) == batch
    assert stopped["files"]
    for file_id, text in stopped["files"].items():
        assert upgraded.client.files.content(file_id).text == text


def assert_jobs_end_as_under_the_release(upgraded):
    finished = upgraded.facts["finished"]
    assert finished["batches"].keys() >= upgraded.facts["stopped"]["batches"].keys()
    for name, expected in finished["batches"].items():
        batch = upgraded.wait(upgraded.batch(name), seconds=120).to_dict()
        assert bill(batch) == bill(expected), name
        if upgraded.facts["stopped"]["batches"][name]["status"] == "in_progress":
            terms = {key: expected["inferenceflow"][key] for key in TERMS}
            assert upgraded.as_recorded(batch["inferenceflow"], terms) == terms, name
        if batch["output_file_id"]:
            text = upgraded.client.files.content(batch["output_file_id"]).text
            assert answers(text) == answers(finished["files"][expected["output_file_id"]]), name
    wallet = upgraded.client.get("/wallet", cast_to=object)
    assert upgraded.as_recorded(wallet, finished["wallet"]) == finished["wallet"]


def assert_unread_results_were_accepted(upgraded):
    """Those that waited in Redis. A request that ran again would have an answer with a new id."""
    reports = [json.loads(each) for lists in upgraded.facts["reports"].values() for each in lists]
    waited = {report["body"]["id"] for report in reports if "id" in report.get("body", ())}
    outputs = (upgraded.batch(name).output_file_id for name in upgraded.facts["stopped"]["batches"])
    given = {body.get("id") for file in outputs for body in upgraded.bodies(file).values()}
    assert waited
    assert waited <= given


def assert_stored_speeds_and_lengths_are_used(upgraded):
    """The new workers have only just started, so nothing else could allow a promise."""
    batch = upgraded.batch("validating")
    asked = {"input_file_id": batch.input_file_id, "endpoint": batch.endpoint}
    quote = upgraded.client.post("/quotes", body=asked, cast_to=object)["data"][0]
    assert quote["strict_available"]
    assert "output lengths from tenant history" in quote["prediction"]["source"]


def new_lines(model, body):
    """They share a prefix, and each is there twice."""
    bodies = ({"model": model, **body(f"{INSTRUCTION}{n // 2}")} for n in range(8))
    return [
        json.dumps({"custom_id": f"r{n}", "body": each}) + "\n" for n, each in enumerate(bodies)
    ]


def new_files():
    """One for each endpoint."""
    greedy = {"max_tokens": 8, "temperature": 0}
    return {
        "/v1/chat/completions": new_lines(
            "tiny", lambda text: {"messages": [{"role": "user", "content": text}], **greedy}
        ),
        "/v1/completions": new_lines("tiny", lambda text: {"prompt": text, **greedy}),
        "/v1/responses": new_lines("tiny", lambda text: {"input": text, "max_output_tokens": 16}),
        "/v1/embeddings": new_lines("encoder", lambda text: {"input": [text, "another"]}),
    }


def test_what_a_release_stored_runs_to_the_end_with_the_same_bills(upgraded):
    stopped = upgraded.facts["stopped"]
    statuses = {batch["status"] for batch in stopped["batches"].values()}
    assert statuses >= FINAL - {"expired"} | {"validating", "in_progress", "finalizing"}
    assert b"INSERT INTO public.scheduling_lease " in upgraded.recording.read("database.sql")

    assert_ended_jobs_are_unchanged(upgraded)
    held = upgraded.batch("promised").inferenceflow["held_micro_usd"]
    assert 0 < held <= stopped["batches"]["promised"]["inferenceflow"]["held_micro_usd"]
    upgraded.assert_reconciled()
    with upgraded.workers(released=False):
        assert_stored_speeds_and_lengths_are_used(upgraded)
        assert_jobs_end_as_under_the_release(upgraded)
    assert_unread_results_were_accepted(upgraded)
    upgraded.assert_reconciled()


def test_the_releases_workers_finish_its_jobs_and_run_new_ones(upgraded):
    with upgraded.workers(released=True):
        assert_jobs_end_as_under_the_release(upgraded)
        batches = [upgraded.submit(lines, endpoint) for endpoint, lines in new_files().items()]
        batches = [upgraded.wait(batch, seconds=120) for batch in batches]
        answers = [
            upgraded.client.post(endpoint[3:], body=json.loads(lines[0])["body"], cast_to=object)
            for endpoint, lines in new_files().items()
        ]

    assert all(answer["usage"]["total_tokens"] for answer in answers)  # Of single requests.
    for batch in batches:
        assert (batch.status, batch.request_counts.completed) == ("completed", 8)
        upgraded.assert_billed_for_its_answers(batch)
    upgraded.assert_reconciled()
