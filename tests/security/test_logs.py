import json
import logging
import sys

import pytest

from inferenceflow.monitoring.logs import JsonLines, TextLines


@pytest.mark.parametrize("formatter", [TextLines, JsonLines])
@pytest.mark.parametrize("shown", [False, True])
def test_a_traceback_names_each_cause_and_quotes_only_if_asked(settings, shown, formatter):
    settings.LOG_ERROR_MESSAGES, prompt = shown, "MARKED"
    try:
        try:
            int(prompt)
        except ValueError as error:
            raise OSError(28, "No space left on device", prompt) from error
    except OSError:
        record = logging.makeLogRecord({"msg": "failed", "exc_info": sys.exc_info()})

    text = formatter().format(record)

    assert text.index("int(prompt)") < text.index("ValueError") < text.index("No space left")
    assert (prompt in text) == shown


def test_a_line_carries_its_ids_and_nothing_else_that_was_attached():
    extra = {"job": "batch_1", "lease": 7, "data": {"args": "MARKED"}}
    record = logging.makeLogRecord({"msg": "leased %d", "args": (3,), "name": "a", **extra})

    entry = json.loads(JsonLines().format(record))

    assert TextLines().format(record).endswith(" a leased 3 job=batch_1 lease=7")
    assert entry.keys() == {"time", "level", "logger", "message", "job", "lease"}
    assert (entry["message"], entry["job"], entry["lease"]) == ("leased 3", "batch_1", 7)
