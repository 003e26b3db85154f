import pytest

from tests.support.guides import Guide


@pytest.fixture
def guide(stack):
    """Opens docs/guides/NAME.md in an empty folder. Call `finish()` on it at the end."""
    # A guide's workers idle for most of its test, while its commands start.
    stack.env |= {"OUTBOX_POLL_INTERVAL": "0.5", "OUTBOX_RECOVERY_INTERVAL": "2"}
    return lambda name, **options: Guide(name, stack, **options)
