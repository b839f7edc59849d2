"""The images and PDFs that a table's cells hold or name. Only the service decodes them."""

import base64
import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

# With formats that the service refuses, so that such a file gets a row which says so.
_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|gif|tiff?|bmp|avif|hei[cf]|svg|pdf)$", re.I)
_DATA_URL = re.compile(r"data:[^,]*;base64,")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_MAX_BYTES = 2**28  # A file is read whole. The service's own limit is lower, unless it was raised.


class UnsendableError(Exception):
    """A row's image cannot be sent. The message names the cause."""


@dataclass(frozen=True)
class ImageFile:
    name: str
    read: Callable[[], bytes]


@dataclass(frozen=True)
class ImageCell:
    """A cell whose images go in a prompt, in place of its text."""

    value: Any


class Files:
    """Where the files are that a table names. This one has none, and so opens no path."""

    def find(self, name: str) -> ImageFile:
        raise UnsendableError(f"there is no file {name[:200]!r}")


def has_image_suffix(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and bool(_SUFFIX.search(str(name).strip()[-6:]))


def holds_image(cell: object) -> bool:
    """Whether the cell is an image itself: Hugging Face's struct for one, or Pillow's object."""
    if isinstance(cell, Mapping):
        return isinstance(cell.get("bytes"), bytes) or cell.keys() == {"bytes", "path"}
    if isinstance(cell, list):
        return bool(cell) and holds_image(cell[0])
    return hasattr(cell, "getexif")


def check_size(name: str, size_bytes: int) -> None:
    if not size_bytes:
        raise UnsendableError(f"{name!r} is empty")
    if size_bytes > _MAX_BYTES:
        raise UnsendableError(f"{name!r} has more than {_MAX_BYTES // 2**20} MiB")


def images_in(cell: Any, files: Files) -> list[ImageFile]:
    """Return the cell's images, which are not yet read. Raises UnsendableError."""
    match cell.tolist() if hasattr(cell, "tolist") else cell:
        case None | "":
            return []
        case str(text):
            return _named(text, files)
        case os.PathLike():
            return [files.find(os.fsdecode(cell))]
        case bytes(content) | {"bytes": bytes(content)}:
            check_size("image", len(content))
            return [ImageFile("", lambda: content)]
        case {"path": str(path)}:
            return _named(path, files)
        case [*items]:
            return [image for item in items for image in images_in(item, files)]
        case _ if holds_image(cell):
            try:
                cell.load()  # Pillow opens a file lazily, so only this finds the damage.
            except OSError as error:
                raise UnsendableError(f"the image is damaged: {error}") from None
            return [ImageFile("", partial(_encoded, cell))]
    raise UnsendableError(f"{str(cell)[:200]!r} is neither an image nor the name of a file")


def _named(text: str, files: Files) -> list[ImageFile]:
    if not (trimmed := text.strip()):
        return []
    if header := _DATA_URL.match(trimmed):
        try:
            return images_in(base64.b64decode(trimmed[header.end() :]), files)
        except ValueError:
            raise UnsendableError("its `data:` URL is not in base64") from None
    if _ADDRESS.match(trimmed):
        raise UnsendableError(f"no URL is fetched; download {trimmed[:200]} and give its path")
    if trimmed.startswith("["):  # A list, as a CSV or a workbook holds one.
        with contextlib.suppress(ValueError, RecursionError):
            return images_in(json.loads(trimmed), files)
    return [files.find(text)]


def _encoded(image: Any) -> bytes:
    kind = "PNG" if image.mode in _PNG_MODES else "TIFF"
    image.save(content := io.BytesIO(), kind, exif=image.getexif().tobytes())
    return content.getvalue()
