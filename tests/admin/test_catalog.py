from datetime import timedelta

from billing.models import Rate
from billing.pricing import Price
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


def test_a_bad_rate_is_explained_in_the_form(operator):
    make_model()

    for fault, message in [
        ({"window": "60m"}, "already exists"),
        ({"window": "soon"}, "soon"),
        ({"input_rate": "10001"}, "at most $10,000.00"),
        ({"model_name": "other"}, "valid choice"),
    ]:
        form = operator.post(f"{RATES}add/", RATE | fault).context["adminform"].form
        assert message in form.errors.as_text()
    assert Rate.objects.count() == 3
