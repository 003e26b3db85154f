from functools import partial

import pytest


@pytest.fixture
def drain(drain):
    """Here one failure is final, unless the test says otherwise."""
    return partial(drain, max_attempts=1)
