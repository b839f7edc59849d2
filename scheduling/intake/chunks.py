"""Turn a file's lines into database rows, in chunks that can be checked in parallel."""

import json
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain

from billing.errors import NotFoundError
from scheduling.bulk import OutcomeRow
from scheduling.catalog.served_models import get_model
from scheduling.intake.envelope import Envelope, parse_envelope
from scheduling.intake.errors import LineError
from scheduling.intake.loading import CountedLine, PackedRequests, pack_requests
from scheduling.intake.parallel import map_in_order
from scheduling.intake.reader import Line, size_of
from scheduling.intake.token_counter import TokenCounter
from scheduling.models import Job, ModelRevision
from scheduling.prompts.errors import RequestError
from workers.messages import error_body

_CHUNK_LINES = 1000
_CHUNK_CHARACTERS = 2**20


@dataclass(slots=True)
class CheckedChunk:
    errors: list[LineError] = field(default_factory=list)  # Malformed lines.
    rejections: list[OutcomeRow] = field(default_factory=list)  # Well formed, but cannot run.
    requests: PackedRequests | None = None
    forces_lengths: bool = False


def counter_for(model_name: str, endpoint: str) -> tuple[TokenCounter, ModelRevision]:
    revision = get_model(model_name).current_revision
    return TokenCounter(revision, endpoint), revision


CounterFor = Callable[[str, str], tuple[TokenCounter, ModelRevision]]


class LineChecker:
    def __init__(self, job: Job, find_counter: CounterFor = counter_for) -> None:
        self.revision: ModelRevision | None = None  # Of the first served model that a line names.
        self.file_error: LineError | None = None  # An error of the whole file, which stops reading.
        self._job = job
        self._find_counter = find_counter
        self._counter: TokenCounter | None = None
        self._unknown_model: tuple[str, str] | None = None

    def check(self, lines: Iterator[Line]) -> Generator[CheckedChunk, None, None]:
        chunks = self._chunks(lines)
        for chunk in chunks:
            if self.revision:  # No more queries are needed, so forked processes can take over.
                yield from map_in_order(self._check_chunk, chain([chunk], chunks))
            else:
                yield self._check_chunk(chunk)

    def _chunks(self, lines: Iterator[Line]) -> Iterator[list[Line]]:
        chunk: list[Line] = []
        characters = 0
        try:
            for line in lines:
                chunk.append(line if self.revision else self._resolve_model(line))
                characters += size_of(line)
                if len(chunk) >= _CHUNK_LINES or characters >= _CHUNK_CHARACTERS:
                    yield chunk
                    chunk, characters = [], 0
        except LineError as error:
            self.file_error = error
        if chunk:
            yield chunk

    def _resolve_model(self, line: Line) -> Line:
        """Set `revision` and return the line if it names a served model, else return its error."""
        envelope = parse_envelope(line, self._job.endpoint)
        if isinstance(envelope, LineError):
            return envelope
        # Cache the last unknown name, as every line may repeat it.
        if self._unknown_model is None or self._unknown_model[0] != envelope.model:
            try:
                found = self._find_counter(envelope.model, self._job.endpoint)
            except NotFoundError as error:
                self._unknown_model = (envelope.model, str(error))
            else:
                self._counter, self.revision = found
                return line
        return _model_error(envelope, "model_not_found", self._unknown_model[1])

    def _check_chunk(self, lines: list[Line]) -> CheckedChunk:
        parsed = [self._check_model(parse_envelope(line, self._job.endpoint)) for line in lines]
        checked = CheckedChunk(errors=[each for each in parsed if isinstance(each, LineError)])
        if not (self.revision and self._counter):
            return checked
        envelopes = [each for each in parsed if isinstance(each, Envelope)]
        results = self._counter.measure([envelope.body for envelope in envelopes])
        runnable = []
        for envelope, result in zip(envelopes, results, strict=True):
            line, custom_id = envelope.line, json.dumps(envelope.custom_id)
            if isinstance(result, RequestError):
                checked.rejections.append(_rejection_row(self._job.pk, line, custom_id, result))
            else:
                checked.forces_lengths |= result.forces_length
                runnable.append(CountedLine(line, custom_id, result))
        checked.requests = pack_requests(self._job.pk, self.revision, runnable)
        return checked

    def _check_model(self, envelope: Envelope | LineError) -> Envelope | LineError:
        name = self.revision.served_model.name if self.revision else None
        if isinstance(envelope, LineError) or envelope.model == name:
            return envelope
        message = f"A batch has one model, here {name!r}, but this is {envelope.model!r:.200}."
        return _model_error(envelope, "model_mismatch", message)


def _model_error(envelope: Envelope, code: str, message: str) -> LineError:
    line, custom_id = envelope.line, envelope.custom_id
    return LineError(code, message, line=line, param="body.model", custom_id=custom_id)


def _rejection_row(job_id: int, line: int, custom_id: str, error: RequestError) -> OutcomeRow:
    body = error_body(str(error), status_code=400, code=error.code, param=error.param)
    return OutcomeRow(job_id, line, custom_id, 400, error.code, json.dumps(body))
