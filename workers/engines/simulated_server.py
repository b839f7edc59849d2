"""The simulated engine behind OpenAI's routes and vLLM's metrics, for the drill and rehearsals.

Arguments: a port on loopback, the model's name, and its speed. It has no tokenizer, so it states
no input tokens.
"""

import sys

import msgspec
from aiohttp import web

from workers.engines import RejectedError
from workers.engines.simulated import SimulatedEngine
from workers.messages import Lease, LeasedRequest, ModelSpec, Priority, error_body


async def create_app(model: ModelSpec, speed: float | None) -> web.Application:
    engine, finished = SimulatedEngine(speed=speed), 0
    await engine.load(model)

    async def list_models(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": model.name}]})

    async def answer(call: web.Request) -> web.Response:
        nonlocal finished
        request = LeasedRequest(0, 0, 0, msgspec.Raw(await call.read()))
        lease = Lease(
            boot_id="",
            id=0,
            job="",
            endpoint=call.path,
            priority=Priority.NORMAL,
            cache_salt="",
            requests=[request],
        )
        try:
            body, _ = await engine.answer(lease, request)
        except RejectedError as error:
            return web.json_response(error_body(str(error), status_code=400), status=400)
        finished += len(body.get("choices") or body.get("data") or body["results"])
        return web.json_response(body)

    async def metrics(_: web.Request) -> web.Response:
        telemetry = engine.telemetry()
        counters = msgspec.to_builtins(telemetry.counters)
        values = {
            "num_requests_running": telemetry.running,
            "request_success_total": finished,
            "generation_tokens_total": counters["output_tokens"],
            "inter_token_latency_seconds_count": counters["output_tokens"],
            "inter_token_latency_seconds_sum": counters["request_seconds"],
        }
        return web.Response(text="".join(f"vllm:{name} {n}\n" for name, n in values.items()))

    app = web.Application()
    app.router.add_get("/v1/models", list_models)
    app.router.add_get("/metrics", metrics)
    app.router.add_post("/v1/{endpoint:.+}", answer)
    return app


def main(port: str, name: str, speed: str) -> None:
    model = ModelSpec(
        name=name, repository=name, revision="", tokenizer_revision="", context_length=10**6
    )
    app = create_app(model, float(speed))
    web.run_app(app, host="127.0.0.1", port=int(port), handler_cancellation=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
