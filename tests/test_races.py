import pytest

from tests.races import overtaken_by


@pytest.mark.django_db(transaction=True)
def test_an_exception_in_the_rival_fails_the_test():
    with pytest.raises(ZeroDivisionError), overtaken_by(lambda: 1 / 0):
        pass
