"""Find the images and PDFs in a chat or a response, and put stored images in their place."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from scheduling.prompts.bodies import ATTACHMENT_PARTS, StoredImage
from scheduling.prompts.errors import RequestError

_ADVICE = "send its bytes as a `data:` URL, or upload it to /v1/files and give its `file_id`"
_DATA_URL = re.compile(r"\s*data:[^,]{0,400}?(;\s*base64)?,", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*([a-z][a-z0-9+.-]{0,20}:|//)", re.IGNORECASE)
_BASE64 = re.compile(r'("data:[^",]{0,400};base64,)[^"]*')
# The second form is an escaped letter, with which JSON may spell any of the others.
_MENTION = re.compile("|".join([*(f'"{name}"' for name in ATTACHMENT_PARTS), r"\\u00[5-7]"]))


@dataclass(frozen=True)
class Source:
    """An attachment as it was sent: in base64, or as the id of an uploaded file."""

    param: str
    base64: bytes = field(default=b"", repr=False)
    file_id: str = ""

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.base64 or f"id {self.file_id!a}".encode()).digest()[:16]


def may_have_attachments(json_text: str) -> bool:
    """A quick test of a line that is not yet parsed. It may err only by saying yes."""
    return _MENTION.search(json_text) is not None


def without_base64(json_text: str) -> str:
    """A line without the data of its `data:` URLs."""
    return _BASE64.sub(r"\1", json_text)


def has_attachments(body: dict[str, Any]) -> bool:
    return any(_is_attachment(part) for message, key, _ in _contents(body) for part in message[key])


def find_sources(body: dict[str, Any]) -> list[Source]:
    """The attachments of a body that is not yet checked, in order. Raises RequestError."""
    sources = []
    for message, key, path in _contents(body):
        for index, part in enumerate(message[key]):
            if _is_attachment(part):
                param = f"{path}.{key}[{index}]"
                if message.get("role") != "user":
                    _refuse(
                        "Only a user message can hold an image or a PDF: move it to one.", param
                    )
                sources.append(_source(part, param))
    return sources


def replace_sources(body: dict[str, Any], images: Sequence[Sequence[StoredImage]]) -> None:
    """Put each of `find_sources`' attachments' images in the place of its part."""
    remaining = iter(images)
    for message, key, _ in _contents(body):
        parts = []
        for part in message[key]:
            if _is_attachment(part):
                parts += [{"type": "image_url", "image_url": image} for image in next(remaining)]
            else:
                parts.append(part)
        message[key] = parts


def _contents(body: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each message that has a list of parts, with that list's key and the message's parameter."""
    extra = body.get("extra_body")
    fields = body | extra if isinstance(extra, dict) else body
    for name in ("messages", "input"):
        messages = fields.get(name)
        for index, message in enumerate(messages if isinstance(messages, list) else ()):
            for key in ("content", "output"):
                if isinstance(message, dict) and isinstance(message.get(key), list):
                    yield message, key, f"{name}[{index}]"


def _is_attachment(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ATTACHMENT_PARTS


def _source(part: dict[str, Any], param: str) -> Source:
    # A chat nests a part's fields under the name of its type, and a response does not.
    nested = part.get("file") or part.get("image_url")
    fields = part | nested if isinstance(nested, dict) else part
    names = ("file_id", "file_data", "url", "image_url", "file_url")
    given = {name: fields[name] for name in names if isinstance(fields.get(name), str)}
    given = {name: text for name, text in given.items() if text}
    if len(given) != 1:
        cause = "has more than one source" if given else "names no image or PDF"
        _refuse(f"This part {cause}: {_ADVICE}.", param, "invalid_image")
    ((name, text),) = given.items()
    if name == "file_id" or (text.startswith("file-") and text[5:].isalnum()):
        return Source(param, file_id=text[:80])
    if header := _DATA_URL.match(text):
        if not header[1]:
            _refuse("A `data:` URL must be in base64.", param, "invalid_base64_image")
        text = text[header.end() :]
    elif name != "file_data" or _ADDRESS.match(text):
        message = f"No URL is fetched and no path is opened for an image or a PDF: {_ADVICE}."
        _refuse(message, param, "invalid_image_url")
    if not text:
        _refuse("The image or PDF is empty.", param, "empty_image_file")
    return Source(param, base64=text.encode(errors="replace"))


def _refuse(message: str, param: str, code: str = "unsupported_content") -> NoReturn:
    raise RequestError(message, param=param, code=code)
