"""Uvicorn's HTTP protocol, with the limits on slow clients and large heads that Uvicorn lacks."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from outbox.web.middleware import MAX_HEADER_BYTES

HEADER_TIMEOUT = 10.0
STALL_TIMEOUT = 60.0
MAX_PIPELINED = 100
# This limit is well above the one that `RequestChecks` applies, whose answer says what was wrong.
MAX_HEAD_BYTES = 16 * MAX_HEADER_BYTES


class BoundedProtocol(HttpToolsProtocol):
    """Between requests, a connection has a time and a size in which to send the next head."""

    _head_timer: asyncio.TimerHandle | None = None
    _stall_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0
    _has_asked_to_upgrade = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)
        if self._stall_timer:
            self._stall_timer.cancel()

    def pause_writing(self) -> None:
        """`close` would keep the buffer until a reader that has stalled takes it."""
        super().pause_writing()
        self._stall_timer = self.loop.call_later(STALL_TIMEOUT, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._has_asked_to_upgrade:  # The parser would take that request's body for the next.
            return
        # The parser keeps all headers and trailers in memory. Only the body resets the count.
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._head_bytes = 0
        super().on_headers_complete()
        if self.parser.should_upgrade():
            self._has_asked_to_upgrade, self.cycle.keep_alive = True, False
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # The deadline also covers the rest of a body that was refused before it had arrived.
        if self.cycle.response_complete and not self.transport.is_closing():
            self._await_head()

    def _await_head(self) -> None:
        self._stop_timer()
        self._head_timer = self.loop.call_later(HEADER_TIMEOUT, self.transport.close)

    def _stop_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
