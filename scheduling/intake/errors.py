"""The error of a malformed line or file."""

import json
from typing import Any

from scheduling.bulk import OutcomeRow


class LineError(Exception):
    """A malformed line or file. It fails the batch, unless the job skips invalid lines."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        line: int | None = None,
        param: str | None = None,
        custom_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code, self.line, self.param, self.custom_id = code, line, param, custom_id

    def __reduce__(self) -> tuple[Any, ...]:
        return LineError, (self.code, str(self)), self.__dict__  # Pickled between processes.

    def as_json(self) -> dict[str, Any]:
        # The message may quote the file, and PostgreSQL's JSON cannot hold every character.
        message = "".join(c if c.isprintable() else "\ufffd" for c in str(self))
        return {"code": self.code, "message": message, "param": self.param, "line": self.line}

    def as_outcome(self, job_id: int) -> OutcomeRow:
        """The line's entry in the error file, when it is skipped."""
        error, custom_id = json.dumps(self.as_json()), json.dumps(self.custom_id)
        return OutcomeRow(job_id, self.line or 0, custom_id, None, self.code, error)
