"""The server engine behind the worker's slots, against a server on loopback."""

import asyncio
import contextlib
import json
import time

import pytest
from aiohttp import web

from tests.workers.control_plane import MODEL, SALT, chat, lasting, make_lease
from workers import cli, messages
from workers.engines import CHAT, EMBEDDINGS, RERANK, RESPONSES, SCORE, SetupError
from workers.engines.server import engine as engine_module
from workers.engines.server import throttle
from workers.messages import Usage
from workers.slots import Slots


@pytest.fixture(autouse=True)
def _short_timers(monkeypatch):
    for name, seconds in {"POLL": 0.005, "HEALTH": 0.02, "RETRY": 0.001}.items():
        monkeypatch.setattr(engine_module, f"{name}_SECONDS", seconds)
    for name, seconds in {"WINDOW": 0.01, "QUIET": 0.1, "BACKOFF": (0.005,)}.items():
        monkeypatch.setattr(throttle, f"{name}_SECONDS", seconds)


class Rig:
    """Does with the engine what the worker does, but keeps what it would give back."""

    def __init__(self, engine):
        self.engine, self.results, self._ids = engine, [], iter(range(1, 10**6))
        self.slots = Slots(engine, limit=64, report=self._report, on_change=lambda: None)

    def _report(self, data):
        self.results.append(messages.decode_report(data))

    @property
    def stands_by(self):
        return self.engine.telemetry().usable_slots == 0

    def send(self, *bodies, endpoint=CHAT):
        numbered = {next(self._ids): body for body in bodies}
        self.slots.take(make_lease(numbered, endpoint=endpoint), lambda: None)

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                self.engine.progress()
                self.slots.resize(self.slots.limit)
                await asyncio.sleep(0.002)

    async def statuses(self):
        await self.until(lambda: not len(self.slots))
        return [result.status_code for result in sorted(self.results, key=lambda r: r.request_id)]

    async def answer(self, body, endpoint=CHAT):
        self.send(body, endpoint=endpoint)
        await self.statuses()
        return json.loads(bytes(self.results[-1].body))


def configure(url, *flags):
    given = ["--model=tiny", "--redis-url=redis://unused", "--engine=server", f"--server-url={url}"]
    return cli.configure([*given, "--server-model=theirs", *flags])


def run(server, test, *flags):
    async def main():
        _, engine = configure(server.url, *flags)
        try:
            await engine.prepare()
            await engine.load(MODEL)
            return await test(Rig(engine))
        finally:
            engine.close()
            await engine._client._session.close()

    return asyncio.run(main())


def answering(**fields):
    message = {"role": "assistant", "content": "Yes"}
    body = {"choices": [{"index": 0, "message": message}]} | fields
    return lambda call, sent: web.json_response(body) if sent else None


def test_the_server_gets_its_own_name_and_key_and_the_customer_ours(server, monkeypatch):
    monkeypatch.setenv("SERVER_API_KEY", "sesame\n")
    internal = {"answer_shape": "function_call", "given_schema": {}, "tool_schemas": [None]}

    answer = run(server.start(), lambda rig: rig.answer(lasting(3) | internal))

    assert server.bodies == [lasting(3) | {"model": "theirs"}]
    assert server.keys == {"Bearer sesame"}
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("tiny", 5 + 3)


def test_vllm_gets_the_tenants_cache_salt_and_a_short_context_is_warned_of(server, caplog):
    listed = {"data": [{"id": "theirs", "owned_by": "vllm", "max_model_len": 512}]}
    server.intercept = lambda call, _: web.json_response(listed) if "mod" in call.path else None

    run(server.start(), lambda rig: rig.answer(chat()))

    assert server.bodies[0]["cache_salt"] == SALT
    assert "--context-length 512" in caplog.text


@pytest.mark.parametrize(
    ("endpoint", "model", "body", "field"),
    [
        ("/v1/completions", {}, {"prompt": ["a", "b"], "max_tokens": 2}, "choices"),
        (EMBEDDINGS, {"embedding_size": 4}, {"input": ["a", "b"]}, "data"),
        (RERANK, {"scores_pairs": True}, {"query": "a", "documents": ["a", "b"]}, "results"),
        (SCORE, {"scores_pairs": True}, {"queries": ["a"], "documents": ["a", "b"]}, "data"),
    ],
)
def test_every_endpoint_is_forwarded(server, endpoint, model, body, field):
    answer = run(server.start(**model), lambda rig: rig.answer(body, endpoint))

    assert [each["index"] for each in answer[field]] == [0, 1]
    assert (answer["model"], answer["usage"]["prompt_tokens"]) == ("tiny", 5)


def test_a_response_is_made_from_the_sparest_chat_answer(server):
    message = {"role": "assistant", "reasoning_content": "Hm"}
    server.intercept = answering(choices=[{"message": message}], timings={"secret": 1})

    answer = run(server.start(), lambda rig: rig.answer(chat(), RESPONSES))

    assert [item["type"] for item in answer["output"]] == ["reasoning", "message"]


@pytest.mark.parametrize(
    ("stated", "billed"),
    [
        ({"prompt_tokens": 7, "completion_tokens": 2.0}, Usage(7, 2)),
        (None, Usage(5, 0)),
        ({"prompt_tokens": -1, "completion_tokens": 10**12}, Usage(5, 2**31 - 1)),
        ({"prompt_tokens": 7, "prompt_tokens_details": {"cached_tokens": 9}}, Usage(7, 0, 7)),
    ],
)
def test_any_stated_usage_makes_a_valid_report(server, stated, billed):
    server.intercept = answering(usage=stated)

    async def test(rig):
        await rig.answer(chat())
        return rig.results[0].usage

    assert run(server.start(), test) == billed


def test_a_refused_request_fails_with_the_servers_words_but_not_its_secrets(server, monkeypatch):
    monkeypatch.setenv("SERVER_API_KEY", "sesame")
    error = {"error": {"message": f"No seed at {server.url} for sesame.", "param": "seed"}}
    server.intercept = lambda call, body: web.json_response(error, status=422) if body else None

    error = run(server.start(), lambda rig: rig.answer(chat()))["error"]

    assert (error["message"], error["param"]) == ("No seed at http://… for ….", "seed")
    assert len(server.bodies) == 1


def test_an_endpoint_that_the_server_lacks_fails_the_request(server):
    server.intercept = lambda call, body: web.Response(status=404) if body else None

    answer = run(server.start(), lambda rig: rig.answer(chat()))

    assert "does not serve /v1/chat/completions" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("response", "advice"),
    [
        (lambda: web.json_response({"data": [{"id": "other"}]}), "no model 'theirs'.*'other'"),
        (lambda: web.Response(status=401), "set SERVER_API_KEY"),
        (lambda: web.Response(text="<html>"), "no list of models: check --server-url"),
        (lambda: web.Response(status=302, headers={"Location": "/login"}), "redirects"),
    ],
)
@pytest.mark.parametrize("starts_late", [False, True])
def test_a_server_that_does_not_list_the_model_is_refused(server, response, advice, starts_late):
    server.intercept = lambda call, body: response()

    async def test(rig):
        assert rig.stands_by
        server.start()
        await rig.until(lambda: False)

    with pytest.raises(SetupError, match=advice):
        run(server if starts_late else server.start(), test)


def test_an_idle_server_is_filled_up_to_the_slots(server):
    async def test(rig):
        rig.send(*[lasting(10**5)] * 9)
        await rig.until(lambda: server.open == 6)
        assert rig.engine.room() == rig.engine.telemetry().usable_slots == 6

    run(server.start(speed=100), test, "--slots=6")


def cut(call):
    call.transport.abort()
    return web.Response()


@pytest.mark.parametrize(
    "fault",
    [
        *(lambda call, code=code: web.Response(status=code) for code in (401, 409, 424, 500, 502)),
        lambda call: web.json_response({"choices": [{"message": {}, "finish_reason": "abort"}]}),
        lambda call: web.Response(text="<html>Down for maintenance</html>"),
        lambda call: web.json_response({"error": "out of memory"}),
        lambda call: asyncio.sleep(60),
        cut,
    ],
)
def test_a_server_that_lists_the_model_but_cannot_answer_fails_no_line(server, fault):
    server.intercept = lambda call, body: fault(call) if body else None

    async def test(rig):
        rig.send(*[chat()] * 3)
        await rig.until(lambda: len(server.bodies) > (2 if server.open else 12))
        assert not rig.results
        server.intercept = lambda call, body: None
        return await rig.statuses()

    assert run(server.start(), test, "--hang-seconds=0.05") == [200] * 3


@pytest.mark.parametrize("code", [403, 500])
def test_a_line_that_a_sound_server_always_fails_on_fails_alone(server, code):
    server.intercept = lambda call, body: web.Response(status=code) if "bad" in str(body) else None

    async def test(rig):
        rig.send(chat(), chat("bad"), chat())
        return await rig.statuses()

    assert run(server.start(), test) == [200, 500, 200]


def test_a_line_that_crashes_the_server_fails_alone(server):
    down_until = [0]

    def crash(call, body):
        if "bad" in str(body):
            down_until[0] = time.monotonic() + 0.05
        return cut(call) if time.monotonic() < down_until[0] else None

    async def test(rig):
        rig.send(*[chat()] * 8, chat("bad"), *[chat()] * 8)
        return await rig.statuses()

    server.intercept = crash
    assert run(server.start(), test) == [200] * 8 + [500] + [200] * 8


@pytest.mark.parametrize("status", [429, 503])
def test_refusals_lower_the_limit_and_fail_no_line(server, status):
    async def test(rig):
        await rig.until(lambda: rig.send(lasting(5)) or rig.engine.room() == 8)
        server.intercept = lambda call, body: web.Response(status=status) if body else None
        sent = len(server.bodies)
        await rig.until(lambda: rig.send(chat()) or len(server.bodies) > sent + 30)
        assert rig.engine.room() <= 1
        rig.slots.give_back_waiting()
        rig.send(chat())
        server.intercept = lambda call, body: None
        return set(await rig.statuses())

    assert run(server.start(speed=2000), test, "--slots=8") == {200}


@pytest.mark.parametrize("header", ["120", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_long_retry_after_makes_the_worker_stand_by(server, header):
    busy = {"status": 429, "headers": {"Retry-After": header}}
    server.intercept = lambda call, body: web.Response(**busy) if body else None

    async def test(rig):
        rig.send(chat(), chat())
        await rig.until(lambda: rig.stands_by)

    run(server.start(), test)
    assert len(server.bodies) == 1


def test_a_live_call_aborts_the_batch_which_goes_on_after_it(server):
    async def test(rig):
        rig.send(*[lasting(10**5)] * 4)
        await rig.until(lambda: server.open == 4)
        live = asyncio.create_task(rig.engine._client.post(CHAT, lasting(10**5, "live")))
        await rig.until(lambda: server.open == 1 and rig.stands_by)
        assert (len(rig.slots), rig.results) == (4, [])
        live.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await live
        await rig.until(lambda: server.open == 4)

    run(server.start(speed=100), test)


def test_nothing_is_sent_outside_the_hours(server):
    hour = time.localtime().tm_hour

    async def test(rig):
        rig.send(chat())
        return rig.stands_by, rig.slots.is_busy

    later = f"--server-hours={(hour + 2) % 24}-{(hour + 3) % 24}"
    assert run(server.start(), test, later) == (True, False)
    assert run(server, test, f"--server-hours={hour}-{(hour + 2) % 24}") == (False, True)


@pytest.mark.parametrize(
    ("url", "api", "metrics"),
    [
        ("http://gpu:8000", "http://gpu:8000/v1", "http://gpu:8000/metrics"),
        (" http://gpu:8000/v1/", "http://gpu:8000/v1", "http://gpu:8000/metrics"),
        ("https://[::1]/llama/", "https://[::1]/llama/v1", "https://[::1]/llama/metrics"),
    ],
)
def test_the_url_may_end_in_v1_or_not_and_is_not_in_heartbeats(url, api, metrics):
    settings, engine = configure(url)

    assert (engine._options.api_url, engine._options.metrics_url) == (api, metrics)
    assert messages.machine_of(settings.hardware) == "OpenAI-compatible server"
    assert settings.hardware != configure("http://other")[0].hardware


@pytest.mark.parametrize(
    ("url", "flags", "advice"),
    [
        ("", [], "needs --server-url"),
        ("gpu:8000", [], "URL is not valid"),
        ("http://gpu:port", [], "URL is not valid"),
        ("http://me:sesame@gpu", [], "put it in SERVER_API_KEY"),
        ("http://gpu", ["--server-hours=night"], "not a span of hours"),
        ("http://gpu", ["--server-slowdown=0.5"], "above 1"),
        ("http://gpu", ["--engine=simulated"], "need `--engine server`"),
        ("http://gpu", ["--simulated-speed=5"], "need `--engine simulated`"),
        ("http://gpu", ["--", "--dtype=half"], "takes no vLLM arguments"),
    ],
)
def test_bad_options_are_explained(url, flags, advice):
    with pytest.raises(SetupError, match=advice):
        configure(url, *flags)
