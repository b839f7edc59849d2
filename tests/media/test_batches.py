"""Images and PDFs in batches: what workers get, what is billed, and what is stored."""

import asyncio
import json

from tests.images import image_line, opened, pdf, pdf_part, picture
from tests.scheduling.harness import fresh
from workers.engines.simulated import SimulatedEngine
from workers.images import with_images

TEXT_TOKENS = len("user:What?;")


def engine_bodies(worker):
    """What the engine gets for each request that the worker was leased."""
    worker.take()
    requests = [with_images(lease, each) for lease in worker.leases for each in lease.requests]
    return [json.loads(bytes(request.body)) for request in requests]


def images_in(body):
    parts = body["messages"][0]["content"]
    return [opened(part["image_url"]["url"]) for part in parts if part["type"] == "image_url"]


def test_images_and_pages_reach_the_engine_as_data_urls_and_are_billed(harness, customer, worker):
    lines = [image_line("image", picture("red")), image_line("pdf", pdf_part(pdf("blue", "lime")))]
    job = harness.submit(customer, lines)
    assert job.open_input_tokens == 2 * TEXT_TOKENS + 4 * 2 + 2 * (10 * 5)

    harness.dispatch()
    (image,), (first, second) = map(images_in, engine_bodies(worker))
    assert (image.size, image.getpixel((9, 9))) == ((112, 56), (255, 0, 0))
    assert first.size == second.size == (280, 140)
    assert first.getpixel((9, 9))[2] > 250 < second.getpixel((9, 9))[1]

    harness.run(worker)
    assert (fresh(job).status, fresh(job).input_tokens) == ("completed", job.open_input_tokens)


def test_the_simulated_engine_answers_each_image_in_its_own_way(harness, customer, worker):
    colours = ("red", "blue", "red")
    harness.submit(customer, [image_line(str(n), picture(c)) for n, c in enumerate(colours)])
    harness.dispatch()
    worker.take()

    async def answers():
        engine = SimulatedEngine()
        await engine.load(worker.assignment.model)
        pairs = [(lease, each) for lease in worker.leases for each in lease.requests]
        return [await engine.answer(lease, with_images(lease, each)) for lease, each in pairs]

    red, blue, red_again = (body["choices"] for body, _ in asyncio.run(answers()))
    assert red == red_again != blue
