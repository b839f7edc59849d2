"""Images and PDFs for tests, drawn on the spot, and the lines that send them."""

import base64
import io
import random
import zipfile

from PIL import Image

from tests.factories import CHAT


def saved(image, kind="PNG", **options) -> bytes:
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def picture(colour="red", size=(112, 56), kind="PNG") -> bytes:
    return saved(Image.new("RGB", size, colour), kind)


def noise(size) -> bytes:
    """A PNG of three bytes for each pixel."""
    return saved(Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1])))


def pdf(*colours, size=(280, 140)) -> bytes:
    """A page of each colour. `size` is in pixels, at the 150 dpi at which pages are drawn."""
    first, *others = (Image.new("RGB", size, colour) for colour in colours)
    return saved(first, "PDF", save_all=True, append_images=others, resolution=150)


def data_url(content: bytes, media_type="image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def opened(url: str):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2], validate=True)))


def image_part(given: bytes | str):
    url = given if isinstance(given, str) else data_url(given)
    return {"type": "image_url", "image_url": {"url": url}}


def pdf_part(content: bytes):
    file = {"filename": "a.pdf", "file_data": data_url(content, "application/pdf")}
    return {"type": "file", "file": file}


def image_line(custom_id, *parts, text="What?", **body):
    """A chat for `make_vision_model`. A part may be given as an image's bytes or URL."""
    content = [part if isinstance(part, dict) else image_part(part) for part in parts]
    message = {"role": "user", "content": [*content, {"type": "text", "text": text}]}
    body = {"model": "seeing", "messages": [message], "max_tokens": 10, **body}
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def zipped(files: dict[str, bytes], method=zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, each in files.items():
            archive.writestr(name, each)
    return content.getvalue()
