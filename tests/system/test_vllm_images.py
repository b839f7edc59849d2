"""A model that sees, on real vLLM. The images are long and thin, as a CPU is slow at each tile."""

import json

import pytest
from PIL import ExifTags, Image, ImageDraw

from tests.images import data_url, image_line, pdf_part, picture, saved
from tests.system.running import running_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDE = (1500, 90)
COLOUR, WORD = "What colour is this image?", "What word is written here?"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("vllm"), MODEL) as running:
        yield running


def sign(word):
    image = Image.new("RGB", (1000, 240), "white")
    ImageDraw.Draw(image).text((500, 120), word, "black", anchor="mm", font_size=180)
    return image


def as_pdf(*words):
    first, *others = map(sign, words)
    return saved(first, "PDF", resolution=150, save_all=True, append_images=others)


def sideways(image):
    """A photo as a phone that was held upright stores it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def test_it_tells_images_and_pages_apart_and_our_count_is_the_engines(running):
    asked = {
        "red": ([picture("red", (300, 80), "JPEG")], COLOUR),
        "blue": ([picture("blue", (90, 2600), "WEBP")], COLOUR),
        "hotel": ([sideways(sign("HOTEL"))], WORD),
        "bank": ([pdf_part(as_pdf("BANK"))], WORD),
        "garden": ([pdf_part(as_pdf("GARDEN"))], WORD),
        "two images": ([picture("red", WIDE), picture("blue", (90, 2600), "WEBP")], COLOUR),
        "two pages": ([pdf_part(as_pdf("BANK", "GARDEN"))], "Is <image> a tag?"),
    }
    lines = [
        json.dumps(image_line(key, *parts, text=text, model=MODEL, temperature=0)) + "\n"
        for key, (parts, text) in asked.items()
    ]
    with running.workers_paused():
        batch = running.wait(running.submit(lines), lambda b: b.status != "validating")
        rows = running.query("SELECT custom_id, input_tokens FROM scheduling_request")
    batch = running.wait(batch, seconds=1200)

    answers = running.bodies(batch.output_file_id)
    said = {key: body["choices"][0]["message"]["content"].lower() for key, body in answers.items()}
    used = {key: body["usage"]["prompt_tokens"] for key, body in answers.items()}
    print(said, used)
    assert used == {json.loads(key): tokens for key, tokens in rows}
    assert used.keys() == asked.keys()
    assert [key for key in asked if " " not in key and key not in said[key]] == []
    running.assert_billed_for_its_answers(batch)


def test_a_single_response_sees_an_uploaded_file(running):
    file = running.client.files.create(file=("a.png", picture("red", WIDE)), purpose="vision")

    def ask(**source):
        content = [{"type": "input_image", **source}, {"type": "input_text", "text": COLOUR}]
        given = [{"role": "user", "content": content}]
        options = {"max_output_tokens": 10, "temperature": 0}
        return running.client.responses.create(model=MODEL, input=given, **options)

    by_id, inline = ask(file_id=file.id), ask(image_url=data_url(picture("red", WIDE)))
    assert "red" in by_id.output_text.lower()
    assert by_id.usage.input_tokens == inline.usage.input_tokens > 300
