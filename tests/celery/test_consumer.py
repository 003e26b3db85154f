import logging

import pytest
from amqp.exceptions import RecoverableConnectionError

from outbox.celery.consumer import shorten_lost_connection


@pytest.mark.parametrize(
    ("error", "has_traceback"),
    [(BrokenPipeError, False), (RecoverableConnectionError, False), (KeyError, True)],
)
def test_only_a_lost_connection_is_logged_without_its_traceback(caplog, error, has_traceback):
    log = logging.getLogger(f"{__name__}.{error.__name__}")
    log.addFilter(shorten_lost_connection)
    log.critical("Couldn't ack", exc_info=error())
    assert "Couldn't ack" in caplog.text
    assert (error.__name__ in caplog.text.partition("Couldn't ack")[2]) == has_traceback
