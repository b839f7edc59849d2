import json

import pytest

from inferenceflow.stack.options import CPU_MODEL


@pytest.mark.slow
def test_a_rehearsal_judges_each_job_by_its_first_prediction(cli):
    rehearsal = ("--simulated-speed", 1000, "--model", CPU_MODEL, "--calibrate-for", 14)
    waves = ("--jobs", 3, "--wave", 2, "--gap", 1, "--largest-first")

    command = cli("benchmark", "predictions", *waves, *rehearsal, "--json")

    assert command.code == 0, command.stderr
    result = json.loads(command.stdout)
    jobs = result["verdicts"]
    errors = sorted(abs(job["predicted_seconds"] / job["real_seconds"] - 1) for job in jobs)
    assert (result["engine"], len(jobs), result["median_error"]) == ("simulated", 3, errors[1])
    assert all(0 < job["predicted_seconds"] < job["bound_seconds"] for job in jobs)
