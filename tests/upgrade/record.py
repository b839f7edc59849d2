"""Records what a release stores, for the upgrade tests. Run it once for each release.

    mkdir /tmp/release && git archive COMMIT | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release .venv/bin/python -P tests/upgrade/record.py COMMIT

The release's own stack runs on the simulated engine, and is stopped with jobs in every state. Its
database, files and unread reports are saved. It then runs on, and its final bills are saved too.
The dump is as pg_dump wrote it, except that the models' temporary folder is renamed /models.
"""

import contextlib
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import redis

import workers
from experiments.tiny_model import write_tiny_model
from inferenceflow.stack.options import ModelOptions, StackOptions
from inferenceflow.stack.postgres import find_programs
from inferenceflow.stack.process import wait_until
from inferenceflow.stack.scratch import scratch_stack
from tests.system.running import Running
from workers.messages import REPORTS_PREFIX

RELEASE = Path(workers.__file__).parents[1]
SPEED = 1000
TEMPLATE = "{% for message in messages %}{{ message.role }}:{{ message.content }}\n{% endfor %}"
# The workers are frozen while the jobs are set up, and must not be taken for lost.
PATIENT = {"WORKER_SILENT_SECONDS": "600", "LEASE_SECONDS": "600"}


def lines(count, body, model="tiny"):
    requests = ({"custom_id": f"r{n}", "body": {"model": model, **body(n)}} for n in range(count))
    return [json.dumps(request) + "\n" for request in requests]


def chats(count, topic, **more):
    def body(number):
        text = f"{topic}, a start that is long enough to be a shared prefix: ответ {number}"
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 40, **more}

    return lines(count, body)


def texts(count, repeated=1):
    return lines(count, lambda n: {"input": [f"text {n}" * repeated, "другой"]}, "encoder")


def admitted(batch):
    return batch.status == "in_progress"


def ended_jobs(running):
    """They also give the stack its speeds and its history of answer lengths."""
    submit, skip = running.submit, {"metadata": {"skip_invalid_lines": "true"}}
    jobs = {
        "completed": submit([*chats(130, "History", max_tokens=200), "not JSON\n"], **skip),
        "embedded": submit(texts(5), "/v1/embeddings"),
        "failed": submit(["not JSON\n"]),
    }
    for batch in jobs.values():
        running.wait(batch)
    cancelled = submit(chats(100, "Cancelled", max_tokens=200))
    running.wait(cancelled, lambda batch: batch.request_counts.completed > 0)
    running.wait(running.client.batches.cancel(cancelled.id))
    enough = "SELECT FROM scheduling_speedfit WHERE busy_seconds >= 10"
    assert wait_until(lambda: running.query(enough), 60)
    return jobs | {"cancelled": cancelled}


def running_jobs(running):
    submit = running.submit
    prompts = lines(20, lambda n: {"prompt": f"Prompt {n % 10}", "max_tokens": 9, "temperature": 0})
    inputs = lines(20, lambda n: {"input": f"Input {n}", "max_output_tokens": 20})
    jobs = {
        "finalizing": submit(chats(2, "Short")),
        "promised": submit(chats(80, "Promised"), window="1h", metadata={"admission": "strict"}),
        "running": submit(chats(120, "Running", n=2, max_tokens=20)),
        "repeating": submit(prompts, "/v1/completions"),
        "responding": submit(inputs, "/v1/responses"),
        "embedding": submit(texts(100, repeated=4), "/v1/embeddings"),
    }
    return {name: running.wait(batch, admitted, 60) for name, batch in jobs.items()}


def customer_view(running, jobs):
    client, view = running.client, {"batches": {}, "files": {}}
    for name, job in jobs.items():
        batch = client.batches.retrieve(job.id)
        view["batches"][name] = batch.to_dict()
        for file in filter(None, (batch.input_file_id, batch.output_file_id, batch.error_file_id)):
            view["files"][file] = client.files.content(file).text
    return view | {"wallet": client.get("/wallet", cast_to=object)}


def dump_database(running, models):
    [(version,)] = running.query("SHOW server_version_num")
    command = [find_programs(int(version) // 10_000) / "pg_dump", "--inserts", "--no-owner"]
    dump = subprocess.check_output([*command, running.stack.env["DATABASE_URL"]], text=True)
    return re.sub(r"(?m)^\\(un)?restrict .*$", "", dump).replace(str(models), "/models")


def unread_reports(stack):
    with redis.Redis.from_url(stack.env["REDIS_URL"], decode_responses=True) as client:
        return {key: client.lrange(key, 0, -1) for key in client.keys(f"{REPORTS_PREFIX}*")}


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.send(signal.SIGSTOP)
    yield
    for process in processes:
        process.send(signal.SIGCONT)


def record(stack, models, archive):
    running = Running(stack)
    jobs = ended_jobs(running)
    with contextlib.ExitStack() as outages:
        with frozen(stack.workers):
            jobs |= running_jobs(running)
            outages.enter_context(stack.outage("control"))
            jobs["validating"] = running.submit(chats(10, "Waiting"))
        running.wait(jobs["finalizing"], lambda batch: batch.status == "finalizing")
        running.wait(jobs["promised"], lambda batch: batch.request_counts.completed > 0)
        with frozen(stack.workers):
            outages.enter_context(stack.outage("dispatcher", orderly=True))
        assert wait_until(lambda: json.dumps(unread_reports(stack)).count("request_id") >= 3, 60)
        with frozen(stack.workers):
            facts = {"stopped_at": int(time.time()), "stopped": customer_view(running, jobs)}
            facts["reports"] = unread_reports(stack)
            archive.writestr("database.sql", dump_database(running, models))
            for path in sorted((stack.home.path / "files").rglob("*")):
                if path.is_file():
                    archive.write(path, path.relative_to(stack.home.path))
    for batch in jobs.values():
        running.wait(batch)
    running.assert_reconciled()
    return facts | {"finished": customer_view(running, jobs), "api_key": stack.api_key}


def main(commit):
    target = Path(__file__).resolve().parent / "releases" / f"{commit}.zip"
    os.chdir(RELEASE)  # Or a command that the release starts could import this checkout.
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        chat = write_tiny_model(Path(folder, "tiny"), TEMPLATE)
        encoder = write_tiny_model(Path(folder, "encoder"), "")
        config = {"architectures": ["BertModel"], "hidden_size": 4, "max_position_embeddings": 512}
        (encoder / "config.json").write_text(json.dumps(config))
        models = tuple(ModelOptions(model=str(each)) for each in (chat, encoder))
        options = StackOptions(
            models=models, engine="simulated", simulated_speed=SPEED, env=PATIENT
        )
        with scratch_stack(options) as stack:
            facts = record(stack, folder, archive)
        facts["simulated_speed"] = SPEED
        facts["migrations"] = {
            str(path.relative_to(RELEASE)): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in sorted(RELEASE.glob("*/migrations/0*.py"))
        }
        archive.writestr("facts.json", json.dumps(facts, indent=1))
        for path in sorted(RELEASE.glob("workers/**/*.py")):
            archive.write(path, path.relative_to(RELEASE))


if __name__ == "__main__":
    main(sys.argv[1])
