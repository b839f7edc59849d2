import openai
import pytest
from django.db import transaction

from billing import ledger
from tests.factories import make_model


def test_a_model_shows_its_context_and_rates(sdk):
    served = make_model("org/tiny")

    (model,) = sdk.models.list()

    assert sdk.models.retrieve("org/tiny") == model
    assert model.id == "org/tiny"
    assert model.inferenceflow["context_length"] == served.current_revision.context_length
    assert len(model.inferenceflow["rates"]) == 3
    assert model.inferenceflow["rates"][0] == {
        "completion_window": "1h",
        "input_micro_usd_per_million": 100_000,
        "output_micro_usd_per_million": 400_000,
    }


def test_an_unknown_model_lists_the_known_ones(sdk):
    make_model("org/tiny")

    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        sdk.models.retrieve("gpt-4o")


def test_the_wallet_shows_what_is_available_held_and_owed(sdk, customer):
    with transaction.atomic():
        ledger.open_hold(customer.tenant.pk, 2_000_000, reference="job")
    assert wallet(sdk) == (3_000_000, 2_000_000, 0)

    ledger.reverse(customer.tenant.pk, 3_500_000, source="dispute")
    assert wallet(sdk) == (0, 2_000_000, 500_000)


def wallet(sdk):
    answer = sdk.get("/wallet", cast_to=object)
    return tuple(answer[f"{part}_micro_usd"] for part in ("available", "held", "debt"))
