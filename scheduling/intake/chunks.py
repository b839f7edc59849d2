"""Turn a file's lines into database rows, in chunks that can be checked in parallel."""

import json
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain

from billing.errors import NotFoundError, TooLargeError
from scheduling.bulk import OutcomeRow
from scheduling.catalog.served_models import get_model
from scheduling.intake import oversized
from scheduling.intake.envelope import Envelope, parse_envelope
from scheduling.intake.errors import LineError
from scheduling.intake.loading import CountedLine, PackedRequests, pack_requests
from scheduling.intake.parallel import map_in_order, process_count
from scheduling.intake.reader import Line, TextLine, size_of
from scheduling.intake.token_counter import TokenCounter
from scheduling.media.packs import Pack
from scheduling.media.reading import ImageReader
from scheduling.models import Adapter, Job, ModelRevision
from scheduling.prompts.attachments import may_have_attachments
from scheduling.prompts.errors import RequestError
from workers.messages import error_body

_CHUNK_LINES = 1000
_CHUNK_CHARACTERS = 2**20
# Once a line has had an image. A short line may name a file of many pages.
_IMAGE_CHUNK_LINES = 64
_IMAGE_CHUNK_CHARACTERS = 4 * 2**20  # For each process that decodes.


@dataclass(slots=True)
class CheckedChunk:
    errors: list[LineError] = field(default_factory=list)  # Malformed lines.
    rejections: list[OutcomeRow] = field(default_factory=list)  # Well formed, but cannot run.
    requests: PackedRequests | None = None
    forces_lengths: bool = False
    has_images: bool = False


def counter_for(model_name: str, endpoint: str) -> tuple[TokenCounter, ModelRevision]:
    model = get_model(model_name)
    revision = model.current_revision
    return TokenCounter(revision, endpoint, model.current_adapter), revision


CounterFor = Callable[[str, str], tuple[TokenCounter, ModelRevision]]


class LineChecker:
    def __init__(
        self,
        job: Job,
        find_counter: CounterFor = counter_for,
        *,
        images_until: float = math.inf,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Decoding images past `images_until`, by `time.monotonic`, raises OutOfTimeError."""
        self.revision: ModelRevision | None = None  # Of the first served model that a line names.
        self.file_error: LineError | None = None  # An error of the whole file, which stops reading.
        self._job = job
        self._find_counter = find_counter
        self._counter: TokenCounter | None = None
        self._unknown_model: tuple[str, str] | None = None
        self._images_until, self._on_progress = images_until, on_progress
        self._reader: ImageReader | None = None  # From the first line that may have an image.

    @property
    def adapter(self) -> Adapter | None:
        return self._counter.adapter if self._counter else None

    def check(self, lines: Iterator[Line]) -> Generator[CheckedChunk, None, None]:
        try:
            yield from self._check_chunks(self._chunks(lines))
        except TooLargeError as error:
            self.file_error = LineError(error.code, f"The batch's images cannot be kept. {error}")

    def _check_chunks(self, chunks: Iterator[list[Line]]) -> Iterator[CheckedChunk]:
        for chunk in chunks:
            if self.revision and not self._reader:
                # No more queries are needed, so forked processes can take over.
                with_images: list[list[Line]] = []
                texts = self._until_images(chain([chunk], chunks), with_images)
                yield from map_in_order(self._check_chunk, texts)
                yield from (self._check_chunk(each, self._reader) for each in with_images)
            else:
                yield self._check_chunk(chunk, self._reader)

    def _until_images(
        self, chunks: Iterator[list[Line]], with_images: list[list[Line]]
    ) -> Iterator[list[Line]]:
        """The chunks before the first that may have an image, which goes in `with_images`."""
        for chunk in chunks:
            if self._reader:
                with_images.append(chunk)
                return
            yield chunk

    def _chunks(self, lines: Iterator[Line]) -> Iterator[list[Line]]:
        chunk: list[Line] = []
        characters = 0
        try:
            for line in lines:
                chunk.append(line if self.revision else self._resolve_model(line))
                characters += size_of(line)
                self._reader = self._reader or self._reader_for(line)
                if self._is_full(len(chunk), characters):
                    yield chunk
                    chunk, characters = [], 0
        except LineError as error:
            self.file_error = error
        if chunk:
            yield chunk

    def _is_full(self, lines: int, characters: int) -> bool:
        if self._reader:
            most = _IMAGE_CHUNK_CHARACTERS * process_count()
            return lines >= _IMAGE_CHUNK_LINES or characters >= most
        return lines >= _CHUNK_LINES or characters >= _CHUNK_CHARACTERS

    def _reader_for(self, line: Line) -> ImageReader | None:
        if not (self.revision and self._counter and (vision := self._counter.vision)):
            return None
        if not (isinstance(line, TextLine) and may_have_attachments(line.text)):
            return None
        return ImageReader(
            tenant=self._job.tenant,
            vision=vision,
            context=self.revision.context_length,
            job=self._job,
            threads=process_count(),
            ends_at=self._images_until,
            on_progress=self._on_progress,
        )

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

    def _check_chunk(self, lines: list[Line], reader: ImageReader | None = None) -> CheckedChunk:
        parsed = [self._check_model(parse_envelope(line, self._job.endpoint)) for line in lines]
        checked = CheckedChunk(errors=[each for each in parsed if isinstance(each, LineError)])
        if not (self.revision and self._counter):
            return checked
        for error in [each for each in checked.errors if each.code == oversized.CODE]:
            checked.errors.remove(error)
            alone = RequestError(str(error), code=error.code)
            row = _rejection_row(self._job.pk, error.line or 0, json.dumps(error.custom_id), alone)
            checked.rejections.append(row)
        envelopes = [each for each in parsed if isinstance(each, Envelope)]
        bodies = [envelope.body for envelope in envelopes]
        if reader:
            with closing(Pack(self._job.tenant)) as pack:
                results = self._counter.measure_read(reader.read(bodies, pack))
                pack.save(self._job)
        else:
            results = self._counter.measure(bodies)
        runnable = []
        for envelope, result in zip(envelopes, results, strict=True):
            line, custom_id = envelope.line, json.dumps(envelope.custom_id)
            if isinstance(result, RequestError):
                checked.rejections.append(_rejection_row(self._job.pk, line, custom_id, result))
            else:
                checked.forces_lengths |= result.forces_length
                checked.has_images |= bool(result.images)
                runnable.append(CountedLine(line, custom_id, result))
        checked.requests = pack_requests(self._job.pk, self.revision, runnable)
        return checked

    def _check_model(self, envelope: Envelope | LineError) -> Envelope | LineError:
        name = self._counter.model.name if self._counter else None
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
