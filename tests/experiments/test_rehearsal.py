"""The runbook, from proposal to release, against the RunPod stand-in and a real local worker."""

import json

import pytest

from tests.system.running import Running

IMAGE = "example.com/worker@sha256:" + "a" * 64


@pytest.mark.slow
def test_propose_approve_rent_run_audit_economics_release(runpod, start_stack, cli):
    runpod.run_workers("--engine", "simulated", "--simulated-speed", "5000")
    env = runpod.env | {
        "PROVISIONING_ENABLED": "true",
        "REVIEWED_GPU_EXPERIMENT_ENABLED": "true",
        "GUARD_ENABLED": "true",
        "GUARD_RUNPOD_API_KEY": runpod.GUARD_KEY,
    }
    running = Running(start_stack(workers=0, env=env))

    def do(*arguments):
        command = cli(*arguments, "--json", **env)
        assert command.code == 0, command.stderr
        return json.loads(command.stdout)

    # The shipped proposal, for the model that this stack serves.
    file = cli.cwd / "proposal.json"
    assert not do("experiment", "propose", "--image", IMAGE, "-o", file)["ready"]
    (served,) = running.query(
        "SELECT repository, revision, context_length FROM scheduling_modelrevision"
    )
    model = dict(zip(("model", "revision", "context_length"), served, strict=True))
    file.write_text(json.dumps(json.loads(file.read_text()) | model))
    digest = do("experiment", "propose", file)["digest"]
    do("experiment", "approve", file, "--digest", digest, "--by", "ops")
    assert not runpod.writes

    rented = do("experiment", "rent", file)
    (pod,) = runpod.pods.values()
    assert (pod["id"], pod["image"], pod["disk"]) == (rented["pod_id"], IMAGE, 80)
    assert (pod["cloud"], pod["gpu"]["id"]) == ("COMMUNITY", "NVIDIA GeForce RTX 4090")

    runs = [
        do("experiment", "run", policy, "--policy", policy, "--requests", 10)
        for policy in ("sequential", "adaptive")
    ]
    assert {(run["instance"], run["simulated"]) for run in runs} == {(rented["instance"], True)}
    assert do("experiment", "audit", "adaptive")["clean"]
    so_far = do("experiment", "economics", "adaptive")
    assert any("still rented" in note for note in so_far["notes"])

    release = cli("release", rented["instance"], **env)
    assert release.code == 0, release.stderr
    assert (runpod.pods, len(runpod.created)) == ({}, 1)
    ((state, uptime),) = running.query("SELECT state, gone_at - created_at FROM providers_instance")
    assert state == "gone"

    final = do("experiment", "economics", "adaptive", "--invoice-usd", 1, "--attested-by", "ops")
    hours = uptime.total_seconds() / 3600
    assert final["output_tokens"] == sum(run["output_tokens"] for run in runs)
    assert final["estimate"]["paid_seconds"] == pytest.approx(uptime.total_seconds())
    assert final["estimate"]["fees_micro_usd"] == pytest.approx(
        {"compute": 370_000 * hours, "storage": 11_112 * hours, "ancillary": 0}, abs=1
    )
    assert final["invoice"]["cost_micro_usd"] == 1_000_000
    running.assert_reconciled()
