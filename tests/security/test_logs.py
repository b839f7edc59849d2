import logging
import sys

import pytest

from inferenceflow.logs import DiscreetFormatter


@pytest.mark.parametrize("shown", [False, True])
def test_a_traceback_names_each_cause_and_quotes_only_if_asked(settings, shown):
    settings.LOG_ERROR_MESSAGES, prompt = shown, "MARKED"
    try:
        try:
            int(prompt)
        except ValueError as error:
            raise OSError(28, "No space left on device", prompt) from error
    except OSError:
        record = logging.makeLogRecord({"msg": "failed", "exc_info": sys.exc_info()})

    text = DiscreetFormatter().format(record)

    assert text.index("int(prompt)") < text.index("ValueError") < text.index("No space left")
    assert (prompt in text) == shown
