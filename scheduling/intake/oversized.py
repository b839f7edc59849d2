"""A line that an image makes too long. Unlike other long lines, it fails alone."""

import json
import re

from scheduling.intake.errors import LineError
from scheduling.prompts.attachments import may_have_attachments

CODE = "image_file_too_large"
TAIL_CHARACTERS = 2**16  # How much of such a line's end is searched for its `custom_id`.

_ENCODED = re.compile(r';base64,|"file_data"')
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,1024}"|-?\d{1,100})')


def has_image(start: str) -> bool:
    return (
        start.lstrip("\ufeff ").startswith("{")
        and may_have_attachments(start)
        and bool(_ENCODED.search(start))
    )


def image_error(number: int, start_and_end: str, limit: int) -> LineError | None:
    """The line's error, with its `custom_id`. None if that cannot be found."""
    if not (has_image(start_and_end) and (found := _CUSTOM_ID.search(start_and_end))):
        return None
    try:
        custom_id = str(json.loads(found[1], strict=False))
    except ValueError:
        return None
    message = (
        f"With its images and PDFs, the line is longer than {limit:,} bytes: upload them to "
        "/v1/files, and give each one's `file_id`."
    )
    return LineError(CODE, message, line=number, custom_id=custom_id)
