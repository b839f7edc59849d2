"""Check a job's file and load its lines, a chunk at a time.

Each chunk commits on its own, since a long-open transaction would slow the dispatcher. Nothing
reads the rows until the job is admitted, and a second attempt starts by discarding them.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict

from django.conf import settings
from django.db.models import Count, Max, Sum
from django.utils import timezone

from billing.errors import NotFoundError
from scheduling import bulk
from scheduling.bulk import OutcomeRow
from scheduling.files.store import open_file
from scheduling.fleet.catalog import get_model
from scheduling.forecasting.history import lengths_for
from scheduling.intake import duplicates, ordering, repeats
from scheduling.intake.envelope import Envelope, open_envelope
from scheduling.intake.faults import Fault, Rejection
from scheduling.intake.loading import MeasuredLine, store_requests
from scheduling.intake.measuring import Measured, Measurer
from scheduling.intake.reader import FileLimits, TextLine, read_lines
from scheduling.models import Job, ModelRevision
from workers.messages import error_body

MAX_FAULTS = 100
_CHUNK_LINES = 2000
_CHUNK_CHARACTERS = 2**20


def validate_job(job: Job) -> list[Fault]:
    """The faults that fail the job, or none once it is marked as validated."""
    bulk.discard_lines(job)
    loader = _Loader(job)
    try:
        with open_file(job.input_file) as stream:
            loader.load(read_lines(stream, file_limits()))
    except Fault as fault_of_the_file:
        return [*loader.faults[: MAX_FAULTS - 1], fault_of_the_file]
    if loader.revision is None:
        return loader.faults
    if job.skip_invalid_lines:
        duplicates.skip(job)
    elif faults := loader.faults + duplicates.find(job, MAX_FAULTS):
        return sorted(faults, key=lambda fault: fault.line or 0)[:MAX_FAULTS]
    _mark_validated(job, loader.revision, forces_lengths=loader.forces_lengths)
    return []


def file_limits() -> FileLimits:
    return FileLimits(
        file_bytes=settings.MAX_FILE_BYTES,
        lines=settings.MAX_FILE_LINES,
        line_bytes=settings.MAX_LINE_BYTES,
    )


class _Loader:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.faults: list[Fault] = []
        self.revision: ModelRevision | None = None  # That of the first line with a known model.
        self.forces_lengths = False
        self._unknown_model: tuple[str, str] | None = None
        self._envelopes: list[Envelope] = []
        self._outcomes: list[OutcomeRow] = []

    def load(self, lines: Iterable[TextLine | Fault]) -> None:
        count = characters = 0
        for line in lines:
            count += 1
            characters += self._take(line)
            if len(self.faults) == MAX_FAULTS and not self.job.skip_invalid_lines:
                break
            if count >= _CHUNK_LINES or characters >= _CHUNK_CHARACTERS:
                self._flush()
                count = characters = 0
        self._flush()

    def _take(self, line: TextLine | Fault) -> int:
        try:
            if isinstance(line, Fault):
                raise line
            envelope = open_envelope(line, self.job.endpoint)
            self._check_model(envelope)
        except Fault as fault:
            self._note(fault.with_traceback(None))  # Its frames would keep the whole line alive.
            return 0
        self._envelopes.append(envelope)
        return envelope.size

    def _check_model(self, envelope: Envelope) -> None:
        if self.revision is None:
            code, message = "model_not_found", self._adopt_model(envelope.model)
        elif envelope.model != (name := self.revision.served_model.name):
            code = "model_mismatch"
            message = f"A batch has one model, here {name!r}, but this is {envelope.model!r:.200}."
        else:
            return
        if message:
            line, custom_id = envelope.line, envelope.custom_id
            raise Fault(code, message, line=line, param="body.model", custom_id=custom_id)

    def _adopt_model(self, name: str) -> str | None:
        """Returns why it cannot be used. That is remembered, as every line may name it."""
        if self._unknown_model is None or self._unknown_model[0] != name:
            try:
                self.revision = get_model(name).current_revision
                return None
            except NotFoundError as error:
                self._unknown_model = (name, str(error))
        return self._unknown_model[1]

    def _note(self, fault: Fault) -> None:
        if len(self.faults) < MAX_FAULTS:
            self.faults.append(fault)
        if self.job.skip_invalid_lines:
            self._outcomes.append(fault.as_outcome(self.job.pk))

    def _flush(self) -> None:
        requests = []
        for envelope, verdict in zip(self._envelopes, self._measure(), strict=True):
            start = (self.job.pk, envelope.line, json.dumps(envelope.custom_id))
            if isinstance(verdict, Rejection):
                error = error_body(
                    str(verdict), status_code=400, code=verdict.code, param=verdict.param
                )
                self._outcomes.append(OutcomeRow(*start, 400, verdict.code, json.dumps(error)))
            else:
                self.forces_lengths |= verdict.forces_length
                requests.append(MeasuredLine(*start[1:], verdict))
        if self.revision:
            store_requests(self.job.pk, self.revision, requests)
        bulk.add_outcomes(self._outcomes)
        self._envelopes, self._outcomes = [], []

    def _measure(self) -> list[Measured | Rejection]:
        if self.revision is None:
            return []
        bodies = [envelope.body for envelope in self._envelopes]
        return Measurer(self.revision, self.job.endpoint).measure(bodies)


def _mark_validated(job: Job, revision: ModelRevision, *, forces_lengths: bool) -> None:
    errors = dict(job.outcomes.values_list("error_code").annotate(Count("pk")))
    runnable = job.requests.aggregate(
        count=Count("*"),
        input=Sum("input_tokens", default=0),
        output=Sum("output_limit", default=0),
        highest=Max("output_limit", default=0),
        longest_input=Max("input_tokens", default=0),
    )
    is_uneven = runnable["highest"] * runnable["count"] > runnable["output"]
    # Under a cap, the dearest request could end the job before any had run.
    if revision.served_model.reorders_requests and is_uneven and job.max_cost_micro_usd is None:
        ordering.start_long_requests_first(job, runnable["count"])
    found = {
        "validated_at": timezone.now(),
        "revision": revision,
        "forces_lengths": forces_lengths,
        "total_requests": runnable["count"] + sum(errors.values()),
        "failed_requests": sum(errors.values()),
        "errors_by_code": errors,
        "open_input_tokens": runnable["input"],
        "open_output_limit": runnable["output"],
        "open_repeats": repeats.mark_repeats(job),
        "highest_limit": runnable["highest"],
        "longest_input": runnable["longest_input"],
    }
    if runnable["count"]:
        measured = Job(tenant_id=job.tenant_id, endpoint=job.endpoint, **found)
        found["lengths"] = asdict(lengths_for(measured))
    Job.objects.filter(pk=job.pk).update(**found)
