import pytest

from tests.support.guides import Guide


@pytest.fixture
def guide(stack):
    """Opens docs/guides/NAME.md in an empty folder. Call `finish()` on it at the end."""
    return lambda name, **options: Guide(name, stack, **options)
