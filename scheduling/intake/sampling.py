"""Estimate a file's requests and tokens from a sample of its lines, in bounded time."""

import random
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from django.conf import settings

from billing.errors import DomainError
from billing.models import Tenant
from billing.pricing import Tokens
from scheduling.files.store import open_file
from scheduling.intake.chunks import counter_for
from scheduling.intake.envelope import Envelope, parse_envelope
from scheduling.intake.errors import LineError
from scheduling.intake.loading import CountedLine, pack_requests
from scheduling.intake.reader import Line, TextLine, read_lines, size_of
from scheduling.intake.token_counter import CountedRequest, TokenCounter
from scheduling.intake.validation import file_limits
from scheduling.media.packs import Pack
from scheduling.media.reading import ImageReader, OutOfTimeError
from scheduling.media.turns import decoding_turn
from scheduling.models import Adapter, ModelRevision, ServedModel, StoredFile
from scheduling.prompts.attachments import has_attachments, without_base64
from scheduling.prompts.errors import RequestError

_READ_CHARACTERS = 32 * 2**20  # The rest of a larger file is extrapolated from its start.
_SAMPLE_LINES = 500
_SAMPLE_CHARACTERS = 2**20
_IMAGE_SECONDS = 2  # For reading the sizes of a sample's images.
_MAX_REJECTIONS = 10


@dataclass(frozen=True, slots=True)
class RejectedLine:
    line: int
    code: str
    param: str | None
    message: str


@dataclass(frozen=True, slots=True)
class FileEstimate:
    model: ServedModel
    revision: ModelRevision
    adapter: Adapter | None
    requests: int
    worst: Tokens
    highest_limit: int
    longest_input: int
    forces_lengths: bool
    has_images: bool
    profile: dict[str, Any]  # More fields of the job; see `Profile`.
    rejections: list[RejectedLine]


def estimate_file(file: StoredFile, endpoint: str) -> FileEstimate:
    try:
        lines, count = _sample(file)
        envelopes = _envelopes(lines, endpoint)
        counter, revision = counter_for(envelopes[0].model, endpoint)
    except LineError as error:
        place = f"Line {error.line}: " if error.line else ""
        raise DomainError(f"{place}{error}", code=error.code, param="input_file_id") from None
    envelopes = [envelope for envelope in envelopes if envelope.model == envelopes[0].model]
    share = len(envelopes) / len(lines)  # Of the lines that are well formed.
    results = _measure(envelopes, counter, revision, file.tenant)
    envelopes = envelopes[: len(results)]
    rejections = _first_of_each_cause(envelopes, results)
    worst = [result.worst for result in results if isinstance(result, CountedRequest)]
    if not worst:
        causes = " ".join(f"Line {each.line}: {each.message}" for each in rejections)
        raise DomainError(f"No sampled request can run. {causes}", param="input_file_id")
    scale, total = count * share / len(results), sum(worst, Tokens())
    counted = [CountedLine(0, "", each) for each in results if isinstance(each, CountedRequest)]
    return FileEstimate(
        model=counter.model,
        revision=revision,
        adapter=counter.adapter,
        requests=round(scale * len(worst)),
        worst=Tokens(round(scale * total.input), round(scale * total.output)),
        highest_limit=max(each.output for each in worst),
        longest_input=max(each.input for each in worst),
        forces_lengths=any(isinstance(r, CountedRequest) and r.forces_length for r in results),
        has_images=any(line.counted.images for line in counted),
        profile=pack_requests(0, revision, counted).profile.job_fields(scale),
        rejections=rejections,
    )


def _measure(
    envelopes: list[Envelope], counter: TokenCounter, revision: ModelRevision, tenant: Tenant
) -> list[CountedRequest | RequestError]:
    """Count the envelopes, or the first of them if their images take long. This shuffles them."""
    if not (counter.vision and any(has_attachments(each.body) for each in envelopes)):
        return counter.measure([envelope.body for envelope in envelopes])
    random.Random(0).shuffle(envelopes)
    reader = ImageReader(
        tenant=tenant, vision=counter.vision, context=revision.context_length, sizes_only=True
    )
    read: list[dict[str, Any] | RequestError] = []
    with decoding_turn(tenant.pk), closing(Pack(tenant)) as unsaved, suppress(OutOfTimeError):
        enough_at = time.monotonic() + _IMAGE_SECONDS
        reader.ends_at = enough_at + 2 * settings.MAX_IMAGE_SECONDS
        for envelope in envelopes:
            read += reader.read([envelope.body], unsaved)
            if time.monotonic() > enough_at:
                break
    too_slow = RequestError("Its images take too long to read.", code="image_too_complex")
    return counter.measure_read(read or [too_slow])


def _first_of_each_cause(
    envelopes: list[Envelope], results: list[CountedRequest | RequestError]
) -> list[RejectedLine]:
    firsts: dict[tuple[str, str | None], RejectedLine] = {}
    for envelope, result in sorted(zip(envelopes, results, strict=True), key=lambda p: p[0].line):
        if isinstance(result, RequestError):
            cause = (result.code, result.param)
            firsts.setdefault(cause, RejectedLine(envelope.line, *cause, str(result)))
    return list(firsts.values())[:_MAX_REJECTIONS]


def _sample(file: StoredFile) -> tuple[list[Line], float]:
    """A reservoir sample of the lines, in file order, and the file's estimated line count."""
    rng, characters, share_read = random.Random(0), 0, 1.0
    kept: list[tuple[int, Line]] = []
    with open_file(file) as stream:
        for count, line in enumerate(read_lines(stream, file_limits(), precheck=False), start=1):
            if count <= _SAMPLE_LINES:
                kept.append((count, line))
            elif (place := rng.randrange(count)) < _SAMPLE_LINES:
                kept[place] = (count, line)
            characters += size_of(line)
            if characters > _READ_CHARACTERS:
                share_read = stream.tell() / file.size_bytes
                break
    rng.shuffle(kept)
    sizes = accumulate(_text_size(line) for _, line in kept)
    fitting = sum(size <= _SAMPLE_CHARACTERS for size in sizes)
    return [line for _, line in sorted(kept[: max(1, fitting)])], count / share_read


def _text_size(line: Line) -> int:
    """The line's characters without those of its images, which need no tokenizing."""
    return len(without_base64(line.text)) if isinstance(line, TextLine) else 0


def _envelopes(lines: list[Line], endpoint: str) -> list[Envelope]:
    """The envelopes of the well-formed lines. If there are none, raises the first error."""
    parsed = [parse_envelope(line, endpoint) for line in lines]
    if envelopes := [each for each in parsed if isinstance(each, Envelope)]:
        return envelopes
    raise next(each for each in parsed if isinstance(each, LineError))
