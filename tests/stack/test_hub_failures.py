"""`up` with a new model, while a stand-in for Hugging Face fails."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from billing.errors import DomainError
from inferenceflow.management.commands import prepare_stack
from inferenceflow.stack import fitting, hub
from inferenceflow.stack.options import Model
from inferenceflow.stack.preparation import PrepareRequest

MODEL = Model("acme/new", "acme/new")


@pytest.fixture
def statuses(monkeypatch, settings, redis_url):
    """What the hub answers, in turn. With 200, it has a model with no files."""
    settings.REDIS_URL = settings.WORKER_REDIS_URL = redis_url
    left = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(left.pop(0))
            self.end_headers()
            self.wfile.write(json.dumps({"id": MODEL.name, "sha": "0" * 40}).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0))
        yield left
        server.shutdown()


def fit(say):
    fitting._facts(None, MODEL, say)


def register(say):
    prepare_stack._prepare(PrepareRequest([MODEL], {}, is_shared=False), say)


@pytest.mark.parametrize("step", [fit, register])
@pytest.mark.parametrize(
    ("answers", "ending"),
    [
        ([503, 429, 200], "has no config.json"),
        ([500, 502, 503], "answered 503 .* try again later"),
        ([404], "check the name"),
    ],
)
def test_only_a_failure_that_may_pass_is_tried_again(db, statuses, step, answers, ending):
    statuses += answers
    said = []

    with pytest.raises(DomainError, match=ending):
        step(said.append)

    assert (statuses, len(said)) == ([], len(answers) - 1)
