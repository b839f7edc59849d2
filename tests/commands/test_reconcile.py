import pytest
from django.core.management import CommandError, call_command

from billing.models import Wallet


def test_it_fails_only_when_the_books_do_not_balance(transactional_db, capsys):
    call_command("create_tenant", "acme", "--credit", "1")
    call_command("reconcile")
    assert "The books balance." in capsys.readouterr().out

    Wallet.objects.update(available_micro_usd=1_000_001)

    with pytest.raises(CommandError, match="do not balance"):
        call_command("reconcile")
    assert "acme" in capsys.readouterr().out
