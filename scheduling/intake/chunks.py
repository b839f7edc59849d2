"""Turning a file's lines into rows, in chunks that can be checked apart from each other."""

import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain

from billing.errors import NotFoundError
from scheduling.bulk import OutcomeRow
from scheduling.catalog.served_models import get_model
from scheduling.intake.envelope import Envelope, open_envelope
from scheduling.intake.errors import LineError
from scheduling.intake.loading import CountedLine, PackedRequests, pack_requests
from scheduling.intake.parallel import map_in_order
from scheduling.intake.reader import TextLine
from scheduling.intake.token_counter import TokenCounter
from scheduling.models import Job, ModelRevision
from scheduling.prompts.errors import RequestError
from workers.messages import error_body

_CHUNK_LINES = 1000
_CHUNK_CHARACTERS = 2**20


Line = TextLine | LineError


@dataclass(slots=True)
class CheckedChunk:
    faults: list[LineError] = field(default_factory=list)
    rejections: list[OutcomeRow] = field(default_factory=list)
    requests: PackedRequests | None = None
    forces_lengths: bool = False


class LineChecker:
    def __init__(self, job: Job) -> None:
        self.revision: ModelRevision | None = None  # That of the first line with a known model.
        self.fault_of_the_file: LineError | None = None  # What ended the chunks early.
        self._job = job
        self._counter: TokenCounter | None = None
        self._unknown_model: tuple[str, str] | None = None

    def check(self, lines: Iterator[Line]) -> Generator[CheckedChunk, None, None]:
        chunks = self._chunks(lines)
        for chunk in chunks:
            if self.revision:  # Other processes can take over, as no more queries are needed.
                yield from map_in_order(self._check_chunk, chain([chunk], chunks))
            else:
                yield self._check_chunk(chunk)

    def _chunks(self, lines: Iterator[Line]) -> Iterator[list[Line]]:
        chunk: list[Line] = []
        characters = 0
        try:
            for line in lines:
                chunk.append(line if self.revision else self._look_for_model(line))
                characters += len(line.text) if isinstance(line, TextLine) else 0
                if len(chunk) >= _CHUNK_LINES or characters >= _CHUNK_CHARACTERS:
                    yield chunk
                    chunk, characters = [], 0
        except LineError as fault:
            self.fault_of_the_file = fault
        if chunk:
            yield chunk

    def _look_for_model(self, line: Line) -> Line:
        """The line itself if it names a known model, and otherwise its fault."""
        envelope = _open(line, self._job.endpoint)
        if isinstance(envelope, LineError):
            return envelope
        # The last refusal is remembered, as every line may name that model.
        if self._unknown_model is None or self._unknown_model[0] != envelope.model:
            try:
                revision = get_model(envelope.model).current_revision
            except NotFoundError as error:
                self._unknown_model = (envelope.model, str(error))
            else:
                self._counter, self.revision = TokenCounter(revision, self._job.endpoint), revision
                return line
        return _fault_of_model(envelope, "model_not_found", self._unknown_model[1])

    def _check_chunk(self, lines: list[Line]) -> CheckedChunk:
        opened = [self._of_the_model(_open(line, self._job.endpoint)) for line in lines]
        checked = CheckedChunk(faults=[each for each in opened if isinstance(each, LineError)])
        if not (self.revision and self._counter):
            return checked
        envelopes = [each for each in opened if isinstance(each, Envelope)]
        verdicts = self._counter.measure([envelope.body for envelope in envelopes])
        runnable = []
        for envelope, verdict in zip(envelopes, verdicts, strict=True):
            line, custom_id = envelope.line, json.dumps(envelope.custom_id)
            if isinstance(verdict, RequestError):
                checked.rejections.append(_rejected(self._job.pk, line, custom_id, verdict))
            else:
                checked.forces_lengths |= verdict.forces_length
                runnable.append(CountedLine(line, custom_id, verdict))
        checked.requests = pack_requests(self._job.pk, self.revision, runnable)
        return checked

    def _of_the_model(self, envelope: Envelope | LineError) -> Envelope | LineError:
        name = self.revision.served_model.name if self.revision else None
        if isinstance(envelope, LineError) or envelope.model == name:
            return envelope
        message = f"A batch has one model, here {name!r}, but this is {envelope.model!r:.200}."
        return _fault_of_model(envelope, "model_mismatch", message)


def _open(line: Line, endpoint: str) -> Envelope | LineError:
    try:
        return line if isinstance(line, LineError) else open_envelope(line, endpoint)
    except LineError as fault:
        return fault.with_traceback(None)  # Its frames would keep the whole line alive.


def _fault_of_model(envelope: Envelope, code: str, message: str) -> LineError:
    line, custom_id = envelope.line, envelope.custom_id
    return LineError(code, message, line=line, param="body.model", custom_id=custom_id)


def _rejected(job_id: int, line: int, custom_id: str, why: RequestError) -> OutcomeRow:
    error = error_body(str(why), status_code=400, code=why.code, param=why.param)
    return OutcomeRow(job_id, line, custom_id, 400, why.code, json.dumps(error))
