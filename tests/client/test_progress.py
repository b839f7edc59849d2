import sys
from unittest import mock

import pytest
from openai.types import Batch

from inferenceflow.client import progress


@pytest.mark.parametrize(("output_tokens", "counted"), [(7, 7), (0, 500)])
def test_the_speed_is_of_output_or_for_embeddings_of_input(output_tokens, counted):
    batch = Batch.construct(
        status="in_progress",
        request_counts={"total": 2, "completed": 1, "failed": 0},
        usage={"input_tokens": 500, "output_tokens": output_tokens},
    )
    meter = mock.Mock(read=lambda now, tokens: tokens)

    assert f"1/2 lines, {counted} tokens/s" in progress._describe(batch, meter)


def test_a_notebook_gets_one_bar_that_is_updated_in_place(monkeypatch):
    ipython = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython.display", ipython)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    batch = Batch.construct(request_counts={"total": 4, "completed": 1, "failed": 0})

    with progress._display() as show:
        show(batch, "first")
        show(batch, "<second>")

    assert ipython.display.call_count == 1
    (shown,) = ipython.display.return_value.update.call_args.args
    assert shown["text/html"] == '<progress value="1" max="4"></progress> &lt;second&gt;'
