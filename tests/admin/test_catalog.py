import re
from datetime import timedelta

from billing.models import Rate
from billing.pricing import Price
from billing.rates import DEFAULT_TIERS
from tests.factories import make_model

RATES = "/admin/billing/rate/"
RATE = {"model_name": "tiny", "window": "10m", "input_rate": "0.25", "output_rate": "1200"}


def test_rates_are_typed_and_shown_in_dollars(operator):
    make_model()

    operator.post(f"{RATES}add/", RATE)

    rate = Rate.objects.get(window=timedelta(minutes=10))
    assert rate.price == Price(250_000, 1_200_000_000)
    page = operator.get(f"{RATES}{rate.pk}/change/").text
    assert all(f'value="{shown}"' in page for shown in ("10m", "0.25", "1200.00"))


def test_a_served_models_page_is_in_plain_words(operator):
    page = operator.get(f"/admin/scheduling/servedmodel/{make_model().pk}/change/").text

    assert "tool calls by <code>hermes</code>" in page
    assert page.count(">As the setting says<") == 1


def test_a_bad_rate_is_explained_in_the_form(operator):
    make_model()

    for fault, message in [
        ({"window": "60m"}, "already exists"),
        ({"window": "soon"}, "soon"),
        ({"window": "0s"}, "at least 1s"),
        ({"input_rate": "10001"}, "at most $10,000.00"),
        ({"model_name": "other"}, "valid choice"),
    ]:
        form = operator.post(f"{RATES}add/", RATE | fault).context["adminform"].form
        assert message in form.errors.as_text()
    assert Rate.objects.count() == 3


def test_a_rates_history_has_its_prices_and_outlives_registering_again(operator):
    make_model(tiers={timedelta(hours=1): Price(1, 1)})
    operator.post(f"{RATES}add/", RATE | {"window": "24h"})
    rate = Rate.objects.get(window=timedelta(days=1))
    operator.post(f"{RATES}{rate.pk}/change/", RATE | {"window": "1d", "input_rate": "0.075"})
    make_model(tiers=DEFAULT_TIERS)

    page = operator.get(f"{RATES}{rate.pk}/history/").text

    assert "tiny within 24h" in page
    assert "window 24h, input rate $0.25, output rate $1,200.00." in page
    assert re.findall(r"Changed .*", page) == ["Changed input rate from $0.25 to $0.075."]
