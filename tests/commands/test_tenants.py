import pytest
from django.core.management import CommandError, call_command

from billing.models import Tenant
from billing.tenants import authenticate

pytestmark = pytest.mark.django_db


def test_the_last_line_is_a_working_key(capsys):
    call_command("create_tenant", "acme", "--credit", "2.50")
    first = authenticate(capsys.readouterr().out.splitlines()[-1])
    call_command("create_key", "acme", "--name", "ci")
    second = authenticate(capsys.readouterr().out.splitlines()[-1])

    assert first.tenant.wallet.available_micro_usd == 2_500_000
    assert (second.tenant, second.name) == (first.tenant, "ci")
    assert first != second


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["create_tenant", "acme"], "exists already"),
        (["create_tenant", " "], "printable"),
        (["create_tenant", "other", "--credit", "lots"], "not an amount"),
        (["create_tenant", "other", "--allowance", "-5"], "not an amount"),
        (["create_tenant", "other", "--weight", "0"], "whole number from 1"),
        (["create_key", "nobody"], "No tenant is named"),
        (["create_key", "\udcff"], "No tenant is named"),
        (["create_key", "acme", "--name", "x" * 201], "at most 200"),
    ],
)
def test_a_refusal_names_its_cause(arguments, cause):
    call_command("create_tenant", "acme")

    with pytest.raises(CommandError, match=cause):
        call_command(*arguments)
    assert Tenant.objects.get().keys.count() == 1
