import json
from datetime import timedelta
from pathlib import Path

import pytest
from django import conf
from django.core.management import CommandError

from billing.errors import DomainError
from experiments.models import Approval
from experiments.proposals import readiness
from experiments.proposals.approvals import authorise
from experiments.proposals.renting import rent_proposal
from experiments.records.proposal import SHIPPED, read_proposal
from inferenceflow.operations.renting import service
from providers.models import Instance
from scheduling.models import Worker
from tests.experiments.played import experiment, experiment_json
from tests.providers.stand_ins import runpod as stand_in
from workers.hardware import describe

IMAGE = "example.com/worker@sha256:" + "a" * 64
FILE = Path("proposal.json")


def write(**changes):
    FILE.write_text(
        json.dumps(json.loads((FILE if FILE.exists() else SHIPPED).read_text()) | changes)
    )


def approve():
    return experiment("approve", FILE, "--digest", read_proposal(FILE).digest[:12], "--by", "ops")


def blockers(*arguments):
    found = experiment_json("propose", *arguments)["blockers"]
    return [blocker["code"] for blocker in found if not blocker["waived"]]


@pytest.fixture
def approved(lab, runpod, settings, monkeypatch):
    settings.PROVISIONING_ENABLED = settings.REVIEWED_GPU_EXPERIMENT_ENABLED = True
    monkeypatch.setenv("GUARD_ENABLED", "true")
    monkeypatch.setenv("GUARD_RUNPOD_API_KEY", runpod.GUARD_KEY)
    revision = lab.model.current_revision
    write(model=revision.repository, revision=revision.revision, context_length=2048, image=IMAGE)
    approve()
    return read_proposal(FILE)


def test_the_shipped_proposal_is_inert_and_lists_every_blocker(lab, runpod):
    runpod.stock["COMMUNITY"] = "NONE"  # The secure cloud has stock, and must not stand in.
    shown = experiment_json("propose")

    assert (
        shown["proposal"].items()
        >= {
            "model": "Qwen/Qwen3-4B",
            "revision": "1cfa9a7208912126459214e8b04321603b3df60c",
            "context_length": 10240,
            "cloud": "community",
            "gpu_name": "NVIDIA GeForce RTX 4090",
            "gpu_count": 1,
            "disk_gb": 80,
            "image": None,
            "budget_usd": "10",
        }.items()
    )
    assert [blocker["code"] for blocker in shown["blockers"]] == [
        "image_not_pinned",
        "model_not_served",
        "not_approved",
        "no_stock",
        "redis_not_usable",
        "no_watchdog",
        "no_guard",
        "gate_off",
        "gate_off",
    ]
    with pytest.raises(CommandError, match="blocked"):
        experiment("propose", "--check")
    with pytest.raises(CommandError, match="Nothing was rented"):
        experiment("rent", SHIPPED)
    assert (runpod.writes, Approval.objects.count(), Instance.objects.count()) == ([], 0, 0)


def test_each_blocker_stops_the_rental_alone(approved, runpod, monkeypatch):
    assert blockers(FILE) == []
    no_price = {approved.gpu_name: (24, {"community": None})}
    obstacles = [
        ("no_stock", lambda patch: patch.setitem(runpod.stock, "COMMUNITY", "NONE")),
        ("incomplete_quote", lambda patch: patch.setattr(stand_in, "GPUS", no_price)),
        ("no_quote", lambda patch: patch.setattr(conf.settings, "RUNPOD_API_KEY", "")),
        ("no_quote", lambda patch: patch.setattr(conf.settings, "RUNPOD_API_KEY", "wrong")),
        ("no_guard", lambda patch: patch.delenv("GUARD_ENABLED")),
        ("over_ceiling", lambda patch: patch.setattr(conf.settings, "MAX_RENTAL_HOURS", 1)),
        ("gate_off", lambda patch: patch.setattr(conf.settings, "PROVISIONING_ENABLED", False)),
        ("gate_off", lambda p: p.setattr(conf.settings, "REVIEWED_GPU_EXPERIMENT_ENABLED", False)),
        ("redis_not_usable no_watchdog", lambda p: p.setattr(readiness, "is_rehearsal", bool)),
    ]
    for codes, put_in_the_way in obstacles:
        with monkeypatch.context() as patch:
            put_in_the_way(patch)
            assert blockers(FILE) == codes.split()
            with pytest.raises(CommandError, match="Nothing was rented"):
                experiment("rent", FILE)
    assert not runpod.writes


def test_an_approval_is_of_one_exact_proposal(approved):
    write(disk_gb=81)
    assert blockers(FILE) == ["not_approved"]
    for digest in (approved.digest, ""):
        with pytest.raises(CommandError, match="not this proposal's digest"):
            experiment("approve", FILE, "--digest", digest)
    write(image="example.com/worker:latest")
    with pytest.raises(CommandError, match="not pinned by a digest"):
        approve()


def test_an_approval_rents_once(approved, runpod):
    approve()
    instance = rent_proposal(approved)
    assert rent_proposal(approved) == instance
    service.release(instance)
    with pytest.raises(DomainError, match="no unspent approval"):
        rent_proposal(approved)
    assert len(runpod.created) == 1

    approve()
    assert rent_proposal(approved) != instance


def test_a_run_on_an_instance_needs_the_gate_and_the_approved_terms(
    approved, lab, settings, monkeypatch
):
    instance = service.rent(
        offer_id=stand_in.RTX_4090,
        model=lab.model,
        image=IMAGE,
        duration=timedelta(hours=1),
        budget_micro_usd=1_000_000,
    )
    lab.harness.start_worker(instance.name)

    def refusal():
        with pytest.raises(CommandError) as caught:
            experiment("run", "a", "--policy", "fixed", "--requests", 4)
        return str(caught.value)

    for field, value, complaint in (
        ("gpu_name", "NVIDIA GeForce RTX 3090", "its gpu_name is NVIDIA GeForce RTX 3090"),
        ("cloud", "secure", "its cloud is secure"),
        ("image", "other", "its image is other"),
        ("budget_micro_usd", 10_000_001, "its budget is over 10 USD"),
        ("expires_at", instance.created_at + timedelta(hours=4), "longer than 3h"),
    ):
        Instance.objects.update(**{field: value})
        assert complaint in refusal()
        instance.save()
    with monkeypatch.context() as patch:
        patch.setattr("experiments.proposals.approvals.is_rehearsal", bool)
        assert "its worker reports simulated on test" in refusal()
        worker = Worker.objects.get()
        worker.engine, worker.hardware = "vllm", describe([instance.gpu_name], ["0.32.0"])
        assert authorise(instance, worker).instance == instance

    assert authorise(instance, Worker.objects.get()).instance == instance
    Approval.objects.all().delete()
    assert "no approval covers" in refusal()
    settings.REVIEWED_GPU_EXPERIMENT_ENABLED = False
    assert "REVIEWED_GPU_EXPERIMENT_ENABLED is off" in refusal()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"fallback_gpu": "any"}, "unknown field `fallback_gpu`"),
        ({"provider": "vast"}, "provider"),
        ({"gpu_count": 2}, "gpu_count"),
        ({"budget_usd": "ten"}, "not an amount of USD"),
        ({"duration": "0s"}, "more than zero"),
        ({"purpose": "\x1b[2J"}, "purpose"),
    ],
)
def test_a_faulty_proposal_is_refused_with_its_cause(changes, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(**changes)
    with pytest.raises(DomainError, match=complaint):
        read_proposal(FILE)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe{}", b'{"a": "\xff"}', b"[" * 60000])
def test_a_file_that_is_no_proposal_is_refused(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(DomainError, match="is not a proposal"):
        read_proposal(tmp_path / "file")
