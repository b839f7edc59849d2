"""How soon each limit on images and PDFs refuses a call, against taking in a sound photo."""

import io
import random
import time
from dataclasses import dataclass
from typing import Any

import openai
from django.conf import settings
from PIL import Image

from experiments.benchmarks import bad_files, batches
from experiments.benchmarks.images import photo, seeing_model
from experiments.benchmarks.load import Setup

_ACCEPTED = "accepted"


@dataclass(frozen=True, slots=True)
class Refusals:
    seconds: dict[str, float]
    codes: dict[str, str]

    def __str__(self) -> str:
        each = (f"{name} {self.seconds[name]:.2f} ({code})" for name, code in self.codes.items())
        return f"Seconds until a background response was accepted or refused: {', '.join(each)}."


def time_refusals(setup: Setup) -> Refusals:
    setup.say("Sending a file that is past each limit")
    model, seconds, codes = seeing_model(setup, "limits").name, {}, {}
    with batches.new_customer(setup.stack) as customer:
        _send(customer, model, [photo()])  # Starts a decoder.
        for name, files in _cases().items():
            seconds[name], codes[name] = _send(customer, model, files)
    return Refusals(seconds, codes)


def _cases() -> dict[str, list[bytes]]:
    noise = Image.frombytes("RGB", (580, 580), random.Random(0).randbytes(3 * 580**2))
    noise.save(large := io.BytesIO(), "PNG")
    return {
        "sound photo": [photo()],
        "bytes": [bytes(settings.MAX_IMAGE_BYTES + 1)],
        "pixels": [bad_files.billion_pixel_png()],
        "pixels in a PDF": [bad_files.billion_pixel_pdf()],
        "pages": [bad_files.pdf_of(pages=100_000)],
        "context": [bad_files.pdf_of(pages=100, page=b"/MediaBox[0 0 612 792]")],
        "bytes of a request": [large.getvalue()] * 40,
        "encrypted": [bad_files.encrypted_pdf()],
        "memory": [bad_files.swelling_pdf(4096)],
        "time": [bad_files.slow_pdf()],
    }


def _send(customer: openai.OpenAI, model: str, files: list[bytes]) -> tuple[float, str]:
    """The seconds and the error code of one call, which names the files once they are uploaded."""
    ids = {each: customer.files.create(file=each, purpose="user_data").id for each in set(files)}
    content: Any = [{"type": "input_file", "file_id": ids[each]} for each in files]
    began, code = time.perf_counter(), _ACCEPTED
    try:
        message: Any = {"role": "user", "content": content}
        customer.responses.create(model=model, input=[message], background=True)
    except openai.BadRequestError as error:
        code = str(error.code)
    return time.perf_counter() - began, code
