"""What a decoder process is asked, and what it answers. Both are sent as MessagePack."""

from msgspec import Struct

from scheduling.prompts.errors import RequestError
from scheduling.prompts.vision import Size, Vision

IDLE_SECONDS = 30  # A decoder that gets no task for so long exits.
SECONDS_PER_PAGE = 0.5  # Each page that is decoded adds this to a document's time limit.
MAX_REQUEST_BYTES = 32 * 2**20  # Of one request's images, as they are stored.


class Limits(Struct, frozen=True, kw_only=True):
    pixels: int  # Of an image, as it was sent.
    images: int  # Of a request, counting each page.
    tokens: int
    cpu_seconds: float

    @property
    def memory_bytes(self) -> int:
        """Room for the file, and for a few copies of the largest image at four bytes a pixel."""
        return 512 * 2**20 + 16 * self.pixels

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.pixels:
            raise RequestError(
                f"An image has {width:,} by {height:,} pixels, and the limit is {self.pixels:,} "
                "in all: scale it down.",
                code="image_too_large",
            )

    def check_totals(self, *, images: int, tokens: int = 0, size_bytes: int = 0) -> None:
        """Raise if one request has too much. The totals may be those of only its first images."""
        if images > self.images:
            raise RequestError(
                f"A request has at most {self.images:,} images or pages, and this has at least "
                f"{images:,}: split it.",
                code="too_many_images",
            )
        if tokens > self.tokens:
            raise RequestError(
                f"The model's maximum context length is {self.tokens:,} tokens, but {images:,} "
                f"images or pages take {tokens:,}: send fewer in each request.",
                code="context_length_exceeded",
            )
        if size_bytes > MAX_REQUEST_BYTES:
            raise RequestError(
                f"Once decoded, a request's images take at most {MAX_REQUEST_BYTES // 2**20} MiB: "
                "send fewer in each request.",
                code="image_file_too_large",
            )


class Task(Struct, frozen=True, kw_only=True):
    content: bytes
    is_base64: bool
    vision: Vision
    limits: Limits
    sizes_only: bool = False  # Read the headers, and decode nothing.
    first_only: bool = False  # Of a document's pages.


class Page(Struct, frozen=True):
    """An image as the engine gets it: upright, opaque, with 8 bits a channel."""

    size: Size
    media_type: str = ""
    content: bytes = b""


class Reply(Struct, frozen=True):
    pages: list[Page] = []
    error: tuple[str, str] | None = None  # Its code and message.
