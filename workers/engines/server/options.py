"""The server engine's command-line options."""

import argparse
import hashlib
import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from workers.engines import SetupError
from workers.engines.server.hours import Hours
from workers.messages import SETUP_SEPARATOR

KEY_VARIABLE = "SERVER_API_KEY"
SLOTS = 64
SLOWDOWN = 1.3


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerOptions:
    api_url: str  # What an OpenAI client takes as its base URL.
    model: str
    key: str = field(default="", repr=False)
    slots: int = SLOTS
    slowdown: float = SLOWDOWN
    hours: Hours = field(default_factory=Hours)
    hang_seconds: float = 300

    @classmethod
    def of(cls, options: argparse.Namespace) -> Self:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError(f"{KEY_VARIABLE} has a character that no key has: set it again.")
        return cls(
            api_url=_api_url(options.server_url),
            model=options.server_model or options.model,
            key=key,
            slots=options.slots or SLOTS,
            slowdown=options.server_slowdown or SLOWDOWN,
            hours=options.server_hours or Hours(),
            hang_seconds=options.hang_seconds,
        )

    @property
    def host(self) -> str:
        return urlsplit(self.api_url).netloc

    @property
    def metrics_url(self) -> str:
        return f"{self.api_url.removesuffix('/v1')}/metrics"

    @property
    def hardware(self) -> str:
        """The hardware label. It keeps each server's speed apart, and does not give its address."""
        digest = hashlib.sha256(ascii([self.api_url, self.model]).encode()).hexdigest()[:8]
        return f"OpenAI-compatible server{SETUP_SEPARATOR}{digest}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = f"Its key, if it has one, is read from ${KEY_VARIABLE}."
    add = parser.add_argument_group("server engine", about).add_argument
    add("--server-url", metavar="URL", help="of an OpenAI-compatible server, with or without /v1")
    add("--server-model", metavar="NAME", help="its name for the model (default: --model)")
    add(
        "--server-hours",
        type=_hours,
        metavar="FROM-TO",
        help="use it only in these local hours, such as 22:00-06:00,12-13 (default: always)",
    )
    add(
        "--server-slowdown",
        type=_slowdown,
        metavar="FACTOR",
        help=f"how many times slower batches may make its other clients (default: {SLOWDOWN})",
    )


def _hours(text: str) -> Hours:
    try:
        return Hours.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _slowdown(text: str) -> float:
    if not (re.fullmatch(r"\d+(\.\d+)?", text) and 1 < float(text) <= 1000):
        raise argparse.ArgumentTypeError("must be a number above 1, and up to 1000")
    return float(text)


def _api_url(text: str | None) -> str:
    advice = "write it as http://HOST:8000, or https://HOST/v1"
    if not text:
        raise SetupError(f"`--engine server` needs --server-url: {advice}.")
    try:
        url = urlsplit(text.strip())
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or url.query or url.fragment or re.search(r"\s", url.geturl()):
        raise SetupError(f"The server's URL is not valid: {advice}.")
    if "@" in url.netloc:
        raise SetupError(f"Others can read a key in --server-url: put it in {KEY_VARIABLE}.")
    has_version = re.search(r"/v\d", url.path)
    return url.geturl().rstrip("/") + ("" if has_version else "/v1")
