import json
from contextlib import closing

import pytest

from tests.stacks import CommandLine


@pytest.mark.slow
@pytest.mark.vllm
def test_a_batch_runs_through_vllms_own_server_beside_a_live_client(tmp_path):
    with closing(CommandLine(tmp_path / "home", cwd=tmp_path)) as cli:
        command = cli.start("benchmark", "server", "--slots", 4, "--seconds", 12, "--json")
        command.process.wait()

    assert command.code == 0, command.stderr
    found = json.loads(command.stdout)
    assert found["engine"] == "vllm"
    assert min(found["lines_answered"], found["beside_batch"]["calls"]) > 0
