import signal
from unittest import mock

import pytest
from django.core.management import call_command

SIGNALS = (signal.SIGTERM, signal.SIGINT)


@pytest.fixture(autouse=True)
def _restore_handlers():
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_asks_the_loop_to_stop(number):
    def loop(stop):
        assert not stop.is_set()
        signal.raise_signal(number)
        assert stop.wait(10)

    with mock.patch(
        "inferenceflow.management.commands.dispatch.run_forever", side_effect=loop
    ) as run:
        call_command("dispatch")
    run.assert_called_once()
