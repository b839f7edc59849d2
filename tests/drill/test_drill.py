import json

import msgspec
import pytest

from experiments.drill.faults import FAULTS
from experiments.drill.message_faults import encode_altered
from experiments.drill.running import DrillPlan
from inferenceflow.stack.ports import free_port
from workers.messages import Result, Usage, decode_report


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_one_fault_of_each_kind_loses_nothing_and_charges_once(cli):
    faults = -(-len(FAULTS) // 3)

    drill = cli.start("drill", "--seeds", 3, "--stacks", 3, "--faults", faults, "--json")
    drill.process.wait()

    assert drill.code == 0, drill.stdout + drill.stderr
    report = json.loads(drill.stdout)
    assert report["findings"] == []
    assert set(report["recovery_seconds"]) == set(FAULTS)
    assert [len(seed["faults"]) for seed in report["seeds"]] == [faults] * 3
    assert all(fault["requests_in_flight"] for seed in report["seeds"] for fault in seed["faults"])
    assert all(seed["lines"] > 100 for seed in report["seeds"])


def test_late_reports_lose_nothing_and_charge_once_on_a_stack_of_the_drills_own(cli):
    unused = {"DATABASE_URL": f"postgres://127.0.0.1:{free_port()}/the-operators-own"}

    drill = cli.start("drill", "--only", "late-reports", "--json", **unused)
    drill.process.wait()

    assert drill.code == 0, drill.stdout + drill.stderr
    report = json.loads(drill.stdout)
    assert report["findings"] == []
    assert set(report["recovery_seconds"]) == {"late-reports"}
    [seed] = report["seeds"]
    [fault] = seed["faults"]
    assert min(fault["requests_in_flight"], seed["lines"], seed["single_requests"]) > 0
    assert not cli.home.exists()


def test_the_audit_fails_without_fencing(cli, tmp_path):
    drill = cli.start("drill", "--only", "late-reports", "--without-fencing", TMPDIR=str(tmp_path))
    drill.process.wait()

    assert drill.code == 1
    assert "is not that of the undisturbed run" in drill.stdout
    assert "undisturbed." in drill.stdout  # The bill differs too.


@pytest.mark.parametrize(
    "body",
    [
        {"choices": [{"message": {"content": "Hi"}}], "usage": {"completion_tokens": 90}},
        {"object": "response", "output": [], "usage": {"output_tokens": 90}},
    ],
    ids=["a chat line", "a single response"],
)
def test_a_late_report_of_either_kind_would_change_the_bill(body):
    raw = msgspec.Raw(json.dumps(body).encode())
    fields = {"boot_id": "b", "request_id": 1, "epoch": 1, "status_code": 200}

    late = decode_report(encode_altered(Result(**fields, body=raw, usage=Usage(7, 90))))

    assert late.usage == Usage(7, 1)


def test_a_seed_alone_decides_its_faults():
    alone, among_others = (
        DrillPlan(seeds=[5], faults=10),
        DrillPlan(seeds=range(20), faults=10, stacks=3),
    )

    assert alone.faults_of(5) == among_others.faults_of(5) != among_others.faults_of(6)
