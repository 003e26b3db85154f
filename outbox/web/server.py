"""Runs the app under Uvicorn."""

import logging
import math
import signal
import socket

import uvicorn

from outbox import logs
from outbox.errors import ConfigurationError
from outbox.settings import Settings
from outbox.web.app import create_app
from outbox.web.protocol import BoundedProtocol

log = logging.getLogger(__name__)


def serve(settings: Settings, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM, after which the requests under way may finish."""
    logs.configure(settings.log_level, settings.log_format)
    server = make_server(settings)
    # Uvicorn raises the signal again once it has stopped, which would make that look a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    with _listen(host, port) as listener:
        log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])


def make_server(settings: Settings) -> uvicorn.Server:
    app = create_app(settings)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout),
        http=BoundedProtocol,
    )
    server = uvicorn.Server(config)
    app.state.long_polls.is_stopping = lambda: server.should_exit
    return server


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise ConfigurationError(
            f"cannot listen on port {port} of {host!r} ({error}): choose another --port or --host"
        ) from None
    # Connections inherit TCP_NODELAY. Without it, a kept-alive client waits 40 ms for every body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
