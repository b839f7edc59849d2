"""Lines that cannot run fail alone."""

import json

import pytest

from tests.factories import chat_line
from tests.scheduling.harness import fresh, lines_of

HALF = "\ud83d"


@pytest.mark.parametrize(
    ("encoding", "escaped"), [("utf-8", True), ("utf-8", False), ("utf-16", False)]
)
def test_half_an_emoji_fails_only_its_own_line(harness, customer, encoding, escaped):
    lines = [chat_line("text", HALF), chat_line(HALF), chat_line("key", **{HALF: 1})]
    text = "\n".join(json.dumps(line, ensure_ascii=escaped) for line in lines)

    job = harness.submit(customer, text.encode(encoding, "surrogatepass"))
    harness.run(harness.start_worker())

    assert [line["custom_id"] for line in lines_of(fresh(job).output_file)] == [HALF]
    assert fresh(job).errors_by_code == {"invalid_unicode": 2}


@pytest.mark.parametrize("param", ["metadata", "logit_bias", "messages"])
def test_nesting_is_limited_in_every_parameter(harness, customer, param):
    def nested(levels):
        return json.loads("[" * levels + "]" * levels)

    job = harness.submit(
        customer, [chat_line("deep", **{param: nested(63)}), chat_line("a", metadata=nested(62))]
    )
    harness.run(harness.start_worker())

    (line,) = lines_of(fresh(job).error_file)
    error = line["response"]["body"]["error"]
    assert (line["custom_id"], error["param"]) == ("deep", param)
    assert "64 levels" in error["message"]
