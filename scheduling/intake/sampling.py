"""What a file asks for, judged from a sample of its lines, quickly whatever its size."""

import random
from dataclasses import dataclass
from itertools import accumulate

from billing.errors import DomainError
from billing.pricing import Tokens
from scheduling.catalog.served_models import get_model
from scheduling.files.store import open_file
from scheduling.intake.envelope import Envelope, open_envelope
from scheduling.intake.errors import LineError
from scheduling.intake.reader import TextLine, read_lines
from scheduling.intake.token_counter import CountedRequest, TokenCounter
from scheduling.intake.validation import file_limits
from scheduling.models import ModelRevision, StoredFile
from scheduling.prompts.errors import RequestError

_READ_CHARACTERS = 32 * 2**20  # The rest of a larger file is taken to be like its start.
_SAMPLE_LINES = 500
_SAMPLE_CHARACTERS = 2**20
_MOST_REJECTIONS = 10


@dataclass(frozen=True, slots=True)
class RejectedLine:
    line: int
    code: str
    param: str | None
    message: str


@dataclass(frozen=True, slots=True)
class FileEstimate:
    revision: ModelRevision
    requests: int
    worst: Tokens
    highest_limit: int
    longest_input: int
    forces_lengths: bool
    rejections: list[RejectedLine]


def estimate_file(file: StoredFile, endpoint: str) -> FileEstimate:
    try:
        lines, count = _sample(file)
        envelopes = _envelopes(lines, endpoint)
        revision = get_model(envelopes[0].model).current_revision
        counter = TokenCounter(revision, endpoint)
    except LineError as fault:
        place = f"Line {fault.line}: " if fault.line else ""
        raise DomainError(f"{place}{fault}", code=fault.code, param="input_file_id") from None
    envelopes = [envelope for envelope in envelopes if envelope.model == envelopes[0].model]
    verdicts = counter.measure([envelope.body for envelope in envelopes])
    rejections = _first_of_each_cause(envelopes, verdicts)
    worst = [verdict.worst for verdict in verdicts if isinstance(verdict, CountedRequest)]
    if not worst:
        causes = " ".join(f"Line {each.line}: {each.message}" for each in rejections)
        raise DomainError(f"No sampled request can run. {causes}", param="input_file_id")
    scale, total = count / len(lines), sum(worst, Tokens())
    return FileEstimate(
        revision=revision,
        requests=round(scale * len(worst)),
        worst=Tokens(round(scale * total.input), round(scale * total.output)),
        highest_limit=max(each.output for each in worst),
        longest_input=max(each.input for each in worst),
        forces_lengths=any(isinstance(v, CountedRequest) and v.forces_length for v in verdicts),
        rejections=rejections,
    )


def _first_of_each_cause(
    envelopes: list[Envelope], verdicts: list[CountedRequest | RequestError]
) -> list[RejectedLine]:
    firsts: dict[tuple[str, str | None], RejectedLine] = {}
    for envelope, verdict in zip(envelopes, verdicts, strict=True):
        if isinstance(verdict, RequestError):
            cause = (verdict.code, verdict.param)
            firsts.setdefault(cause, RejectedLine(envelope.line, *cause, str(verdict)))
    return list(firsts.values())[:_MOST_REJECTIONS]


def _sample(file: StoredFile) -> tuple[list[TextLine | LineError], float]:
    """Lines drawn evenly (a reservoir), in the file's order, and how many the file has."""
    draw, characters, share_read = random.Random(0), 0, 1.0
    kept: list[tuple[int, TextLine | LineError]] = []
    with open_file(file) as stream:
        for count, line in enumerate(read_lines(stream, file_limits(), survey=False), start=1):
            if count <= _SAMPLE_LINES:
                kept.append((count, line))
            elif (place := draw.randrange(count)) < _SAMPLE_LINES:
                kept[place] = (count, line)
            characters += _size(line)
            if characters > _READ_CHARACTERS:
                share_read = stream.tell() / file.size_bytes
                break
    draw.shuffle(kept)
    fitting = sum(size <= _SAMPLE_CHARACTERS for size in accumulate(_size(k[1]) for k in kept))
    return [line for _, line in sorted(kept[: max(1, fitting)])], count / share_read


def _size(line: TextLine | LineError) -> int:
    return len(line.text) if isinstance(line, TextLine) else 0


def _envelopes(lines: list[TextLine | LineError], endpoint: str) -> list[Envelope]:
    """Of the lines that are well formed. If none is, the first one's fault is raised."""
    envelopes, faults = [], []
    for line in lines:
        try:
            if isinstance(line, LineError):
                raise line
            envelopes.append(open_envelope(line, endpoint))
        except LineError as fault:
            faults.append(fault)
    if not envelopes:
        raise faults[0]
    return envelopes
