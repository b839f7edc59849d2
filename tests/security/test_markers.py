"""Sends marker text through a running stack, forces failures, and searches for leaks."""

import json
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import openai
import psycopg
import pytest
from celery import Celery

from inferenceflow.cli.control_worker import celery_workers
from tests.api.loopback import serving
from tests.stacks import chat_line
from tests.system.running import Running
from tests.waiting import wait_until

PROMPT = "MARKED-PROMPT"
# As when a constraint fails, PostgreSQL quotes the whole row in its detail.
WORKERS = len(celery_workers()) + 1  # The control worker's, and one GPU worker.
QUOTE_THE_ROW = """
    CREATE OR REPLACE FUNCTION quote_the_row() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN RAISE not_null_violation USING MESSAGE = 'refused', DETAIL = NEW::text; END $$;
    CREATE TRIGGER refuse BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION quote_the_row()
"""


@contextmanager
def refusing(running, table, process):
    """Inserts fail within the block, which lasts until the process has logged that."""
    with psycopg.connect(running.stack.env["DATABASE_URL"], autocommit=True) as database:
        log = running.stack.processes[process].log
        before = log.read_text().count("NotNullViolation")
        database.execute(QUOTE_THE_ROW.format(table=table))
        yield
        assert wait_until(lambda: log.read_text().count("NotNullViolation") > before, 60), table
        database.execute(f"DROP TRIGGER refuse ON {table}")


@contextmanager
def task_events(app):
    """Everything that Flower would be told."""
    events, ready = [], threading.Event()
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        receiver.on_consume_ready = lambda *_, **__: ready.set()
        listener = threading.Thread(target=receiver.run, daemon=True)
        listener.start()
        assert ready.wait(30)
        assert wait_until(
            lambda: len(app.control.enable_events(reply=True, limit=WORKERS)) == WORKERS, 60
        )
        try:
            yield events
        finally:
            receiver.should_stop = True
            listener.join()


def flower_pages(stack):
    """Its pages and its API, for both workers and for a lease that is running."""
    password = ("admin", stack.flower_password)
    with httpx.Client(base_url=stack.flower_url, auth=password, trust_env=False, timeout=60) as web:
        leases = []
        running = {"state": "STARTED", "taskname": "workers.run_lease"}
        assert wait_until(
            lambda: leases.extend(web.get("/api/tasks", params=running).json()) or leases, 60
        )
        assert wait_until(lambda: len(web.get("/api/workers?refresh=1").json()) == WORKERS, 60)
        paths = [f"/worker/{name}" for name in web.get("/api/workers").json()]
        paths += [
            "/",
            "/workers?json=1",
            "/broker",
            f"/task/{leases[0]}",
            "/api/tasks",
            "/api/workers",
        ]
        return "".join(web.get(path).raise_for_status().text for path in paths)


def metrics(stack):
    token = {"Authorization": f"Bearer {stack.env['METRICS_TOKEN']}"}
    return (
        httpx.get(f"{stack.url}/metrics", headers=token, trust_env=False, timeout=60)
        .raise_for_status()
        .text
    )


def test_no_prompt_answer_key_or_boot_id_is_seen_outside_the_results(start_stack):
    env = {"TRACE_REQUESTS": "true", "WEBHOOK_ALLOWED_NETWORKS": "127.0.0.1", "LEASE_SECONDS": "4"}
    stack = start_stack(simulated_speed=2000, flower=True, env=env | {"LOG_FORMAT": "json"})
    running, client = Running(stack), Running(stack).client
    app = Celery(broker=stack.env["REDIS_URL"], set_as_current=False, fixups=[])
    said = [{"role": "user", "content": PROMPT}]
    lines = [chat_line(f"r{n}", messages=said, max_tokens=60) for n in range(3)]
    lines.append(chat_line("rejected", messages=[{"role": PROMPT}]))

    with app, task_events(app) as events, serving() as receiver:
        hook = client.webhooks.create(name="a", url=receiver.url, event_types=["batch.completed"])
        with refusing(running, "scheduling_job", "web"), pytest.raises(openai.InternalServerError):
            running.submit(lines, metadata={"note": PROMPT})
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key=f"{stack.api_key}x").files.list()
        assert running.wait(running.submit([f'{{"{PROMPT}\n'])).status == "failed"
        with refusing(running, "scheduling_request", "control"):
            running.submit(lines[:1])
        with refusing(running, "scheduling_outcome", "dispatcher"):
            running.submit(lines[:2])
        with refusing(running, "inferenceflow_delivery", "control"):
            running.wait(running.submit(lines[:1]))

        endless = [chat_line(f"r{n}", messages=said, max_tokens=256) for n in range(2000)]
        batch, inspected = running.submit(endless), []
        inspect = app.control.inspect(timeout=10, limit=WORKERS)
        assert wait_until(
            lambda: inspected.append(inspect.active()) or "lease" in str(inspected), 60
        )
        inspected += [inspect.reserved(), inspect.stats(), inspect.conf(), inspect.report()]
        flower = flower_pages(stack)
        assert batch.id in flower
        client.batches.cancel(batch.id)
        batch = running.wait(running.submit(lines))
        assert wait_until(lambda: any(batch.id.encode() in c.body for c in receiver.calls), 60)

    call = receiver.calls[-1]
    assert client.webhooks.unwrap(call.body, dict(call.headers), secret=hook.signing_secret)
    assert {"task-received", "task-failed"} <= {event["type"] for event in events}
    traces = running.query("SELECT t::text FROM scheduling_requesttrace t")
    samples = running.query("SELECT s::text FROM scheduling_workersample s")
    assert traces
    assert samples
    texts = [
        b["choices"][0]["message"]["content"] for b in running.bodies(batch.output_file_id).values()
    ]
    markers = {
        "prompt": PROMPT,
        "answer": max(texts, key=len)[:30],
        "API key": stack.api_key,
        "signing secret": hook.signing_secret,
        "secret key": stack.env["SECRET_KEY"],
        "PostgreSQL's password": urlsplit(stack.env["DATABASE_URL"]).password,
        "Redis's password": urlsplit(stack.env["REDIS_URL"]).password,
        "Flower's password": stack.flower_password,
        "metrics token": stack.env["METRICS_TOKEN"],
        "boot id": running.query("SELECT boot_id FROM scheduling_worker")[0][0],
    }
    places = {log.name: log.read_text(errors="replace") for log in stack.home.logs.iterdir()}
    places |= {
        "events": json.dumps(events),
        "inspect": str(inspected),
        "Flower": flower,
        "metrics": metrics(stack),
        "rows": str(traces + samples),
    }
    assert [(m, p) for m in markers for p in places if markers[m] in places[p]] == []
    running.assert_reconciled()
