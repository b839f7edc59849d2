"""How time and memory grow with the number of images in a batch."""

import base64
import functools
import io
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import ExifTags, Image

from experiments.benchmarks import batches
from experiments.benchmarks.harness import Harness
from experiments.benchmarks.load import Setup, run_job
from experiments.benchmarks.memory import peak_megabytes
from experiments.benchmarks.ratios import Growth
from experiments.tiny_model import write_tiny_vision_model
from scheduling.catalog.served_models import register_model
from scheduling.models import Job, ServedModel

IMAGES = (200, 2000)
_SIZE = (1000, 750)


@dataclass(frozen=True, slots=True)
class ImageGrowth:
    images: Growth
    file_megabytes: Growth
    seconds: Growth  # From the start of writing the file until the output file was ready.
    peak_megabytes: dict[str, Growth]  # Of the largest process of each service.

    def __str__(self) -> str:
        peaks = ", ".join(
            f"{name} {peak.small:.0f} to {peak.large:.0f}"
            for name, peak in self.peak_megabytes.items()
        )
        return (
            f"{self.images.small:,.0f} against {self.images.large:,.0f} photos "
            f"({self.file_megabytes.large:,.0f} MB) took {self.seconds.small:.1f} against "
            f"{self.seconds.large:.1f} s, or {self.seconds.ratio:.1f} times as long. "
            f"Peak MB: {peaks}."
        )


def by_image_count(setup: Setup) -> ImageGrowth:
    """Run a small and a large batch on an instant worker. Each line has a photo of its own."""
    counts = [setup.config.scaled(count) for count in IMAGES]
    if setup.config.requests:
        counts = [max(1, setup.config.requests // 10), setup.config.requests]
    setup.say(f"Running batches of {counts[0]:,} and {counts[1]:,} photos")
    with setup.workers(seeing_model(setup, "images"), [None]) as harness:
        run_job(harness, _lines(harness.model.name, counts[0]))  # Starts the decoders.
        (small_mb, small, before), (large_mb, large, after) = (_run(harness, n) for n in counts)
    return ImageGrowth(
        images=Growth.of(*counts),
        file_megabytes=Growth.of(small_mb, large_mb),
        seconds=Growth.of(small, large),
        peak_megabytes={name: Growth.of(before[name], after[name]) for name in before},
    )


def _run(harness: Harness, count: int) -> tuple[float, float, dict[str, float]]:
    """The file's megabytes, the seconds that it took, and each service's peak memory."""
    with peak_megabytes(harness.all_processes) as peaks:
        began = time.perf_counter()
        job = run_job(harness, _lines(harness.model.name, count))
        seconds = time.perf_counter() - began
    return job.input_file.size_bytes / 10**6, seconds, peaks


def seeing_model(setup: Setup, name: str) -> ServedModel:
    folder = write_tiny_vision_model(setup.stack.home.path / "seeing")
    return register_model(str(folder), name=name, context_length=32_768)


@functools.cache
def photo() -> bytes:
    """A JPEG that is stored sideways, so that it must be turned and encoded again."""
    coarse = (_SIZE[0] // 6, _SIZE[1] // 6)
    noise = Image.frombytes("RGB", coarse, random.Random(0).randbytes(3 * coarse[0] * coarse[1]))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise.resize(_SIZE).save(jpeg := io.BytesIO(), "JPEG", quality=80, exif=exif)
    return jpeg.getvalue()


def _lines(model: str, count: int) -> Iterator[bytes]:
    def body(number: int) -> dict[str, object]:
        # Bytes after the end of a JPEG make it another file, at no cost to this process.
        encoded = base64.b64encode(photo() + number.to_bytes(4)).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{encoded}"}}
        content = [image, {"type": "text", "text": "What is this?"}]
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 16}

    return batches.batch_lines(model, Job.Endpoint.CHAT, map(body, range(count)))
