import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from providers.clients import base
from providers.clients.lambda_cloud import Lambda
from providers.clients.runpod import RunPod
from providers.clients.vast import Vast
from providers.discovery import discover_machines, discover_offers
from providers.errors import ProviderError
from providers.offers import Lifecycle, Offer, Stock
from tests.providers.stand_ins.read_only import lambda_type, vast_offer
from tests.providers.stand_ins.runpod import RTX_4090
from tests.providers.stand_ins.server import Reply


def offers_by_id():
    return {offer.id: offer for offer in discover_offers().found}


def test_each_providers_units_become_one_kind_of_offer(runpod, vast, lambda_cloud):
    runpod.stock["SECURE"] = "NONE"
    offers = offers_by_id()

    def essentials(offer_id):
        offer = offers[offer_id]
        return offer.gpu_count, offer.vram_gb, offer.hourly_micro_usd, offer.stock

    assert essentials(RTX_4090) == (1, 24, 370_000, Stock.LOW)
    assert essentials("runpod:secure:nvidia-geforce-rtx-4090") == (1, 24, 710_000, Stock.NONE)
    assert "runpod:secure:nvidia-geforce-rtx-3070" not in offers
    assert essentials("vast:7100042") == (1, 24, 320_000, Stock.AVAILABLE)
    assert offers["vast:7100042"].storage_hourly_micro_usd(80) == 20_000
    assert essentials("lambda:gpu_1x_a10") == (1, 24, 910_000, Stock.AVAILABLE)
    assert essentials("lambda:gpu_8x_h100_sxm5") == (8, 80, 23_920_000, Stock.NONE)


def test_unknown_stays_unknown_and_free_stays_free(vast, lambda_cloud):
    vast.offers = [
        {"id": 1, "gpu_name": "RTX 4090", "dph_total": 0.3, "gpu_ram": 0, "reliability": None},
        vast_offer(2, inet_up_cost=0, dph_base=None),
    ]
    offers = offers_by_id()
    assert offers["vast:1"] == Offer(id="vast:1", provider="vast", gpu_name="RTX 4090")
    assert (offers["vast:2"].is_complete, offers["vast:2"].hourly_micro_usd) == (True, 320_000)
    assert "storage fee" in offers["lambda:gpu_1x_a10"].unknown_fees


def test_machines_come_from_every_page_and_hold_no_secret(runpod, vast, lambda_cloud):
    runpod.page_size = 2
    for number in range(5):
        runpod.add_pod(f"pod-{number}", status="EXITED")
    secret = {"jupyter_token": "a-secret"}
    vast.instances = [{"id": n, "actual_status": None} | secret for n in range(60)]
    a10 = lambda_type("gpu_1x_a10", "A10 (24 GB PCIe)", 91)
    lambda_cloud.instances = [{"id": "a", "status": "new-kind", "instance_type": a10} | secret]

    machines = discover_machines().found

    states = [Lifecycle.STOPPED] * 5 + [Lifecycle.STARTING] * 60 + [Lifecycle.UNKNOWN]
    assert [machine.state for machine in machines] == states
    assert "secret" not in repr(machines)


@pytest.mark.parametrize(
    ("reply", "calls", "cause"),
    [
        (401, 1, "refused the API key"),
        (500, 3, "HTTP 500"),
        (Reply(429, "slow down", {"Retry-After": "3600"}), 1, "limiting"),
        (Reply(302, None, {"Location": "/v2/pods"}), 1, "HTTP 302"),
        (Reply(200, "<html>"), 1, "does not follow"),
        (Reply(200, "[" * 5000), 1, "does not follow"),
        (Reply(200, {"gpus": None}), 1, "does not follow"),
        (Reply(200, " " * 20_000), 1, "too large"),
        ("drop", 3, "broke"),
    ],
)
def test_a_failure_is_one_sentence_and_hides_no_other_provider(
    runpod, vast, monkeypatch, reply, calls, cause
):
    monkeypatch.setattr(base, "MAX_REPLY_BYTES", 10_000)
    runpod.fail("GET", "/catalog/gpus", reply, times=100)

    discovery = discover_offers()

    assert {offer.provider for offer in discovery.found} == {"vast"}
    assert cause in discovery.failures["runpod"]
    assert "secret" not in discovery.failures["runpod"]
    assert len(runpod.calls) == calls


@pytest.mark.parametrize("reply", ["hang", "trickle"])
def test_a_reply_that_never_ends_is_given_up(runpod, settings, reply):
    settings.PROVIDER_TIMEOUT_SECONDS = 0.1
    runpod.fail("GET", "/catalog/gpus", reply, times=100)
    assert "did not answer" in discover_offers().failures["runpod"]


def test_a_list_that_never_ends_is_a_failure_not_a_short_list(runpod, monkeypatch):
    monkeypatch.setattr(base, "MAX_PAGES", 3)
    runpod.page_size = 1
    for number in range(4):
        runpod.add_pod(f"pod-{number}")
    assert "did not end" in discover_machines().failures["runpod"]


def test_throttling_is_waited_out_but_a_daily_quota_is_not(runpod, vast, waits):
    runpod.fail("GET", "/catalog/gpus", Reply(429, None, {"Retry-After": "7"}))
    vast.fail("POST", "/api/v0/bundles/", Reply(429, {"error": "search_quota_exceeded"}))
    discovery = discover_offers()
    assert (waits, list(discovery.failures), len(vast.calls)) == ([7], ["vast"], 1)
    assert "midnight" in discovery.failures["vast"]


@pytest.mark.parametrize("key", ["", "  ", "secret\nsecret", "sécret"])
def test_a_provider_without_a_usable_key_is_never_contacted(runpod, settings, key):
    settings.RUNPOD_API_KEY = key
    discovery = discover_offers()
    assert (discovery.found, runpod.calls) == ([], [])
    assert "cret" not in str(discovery.failures)


def test_vast_and_lambda_refuse_writes_before_any_call(vast, lambda_cloud):
    for kind, stand_in in ((Vast, vast), (Lambda, lambda_cloud)):
        client = kind(stand_in.url, stand_in.KEY)
        for write in (client.create, client.delete):
            with pytest.raises(ProviderError, match="read-only"):
                write("1")
        assert stand_in.calls == []


_NAMES = """id gpu_name name status actual_status gpu count cost createdAt start_date memory price
community availability dataCenters dph_base dph_total storage_total_cost gpu_ram num_gpus region
reliability instance_type specs gpus gpu_description regions_with_capacity_available""".split()  # noqa: SIM905
_ODD = [None, True, 0, -1, 1e-9, 0.5, 10**400, float("nan"), float("inf"), "", "x\0", "\ud800"]
_NESTED = [dict.fromkeys(_NAMES, value) for value in _ODD]
_VALUES = st.sampled_from([*_ODD, _ODD, *_NESTED, _NESTED])


@given(st.tuples(*[_VALUES] * len(_NAMES)))
def test_no_value_in_a_reply_causes_a_traceback_or_a_free_gpu(values):
    row = dict(zip(_NAMES, values, strict=True)) | {"id": "1", "gpu_name": "A10"}
    for kind in (RunPod, Vast, Lambda):
        for data in ([row], {"a10": row}):
            client = kind("", "")
            reply = dict.fromkeys(["gpus", "pods", "offers", "instances", "data"], data)
            client._read = lambda *_, reply=reply, **__: reply
            for read in (client.offers, client.machines):
                with contextlib.suppress(ProviderError):
                    assert all(found.hourly_micro_usd != 0 for found in read())
