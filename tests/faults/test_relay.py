"""The relay that the fault run and the benchmark put between a node and a server."""

import select
import socket
import time

import psutil
import pytest

from chaos.relay import Relay
from tests.support.waiting import wait_for

pytestmark = pytest.mark.compat


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


def connect(relay, server, greeting):
    near = socket.create_connection(("127.0.0.1", relay.ports[server.getsockname()[1]]), 60)
    near.sendall(greeting)
    far = server.accept()[0]
    assert far.recv(100) == greeting
    return near, far


def test_a_slow_link_keeps_the_order_and_passes_on_the_end_of_the_stream(tmp_path, server):
    with Relay("link", tmp_path, [server.getsockname()[1]], delay=0.2) as relay:
        near, far = connect(relay, server, b"hello")
        began = time.monotonic()
        with far:
            for number in range(200):
                far.sendall(bytes([number]))
        with near, near.makefile("rb") as stream:
            assert stream.read() == bytes(range(200))
        assert time.monotonic() - began > 0.09


def test_a_cut_link_holds_what_is_sent_until_it_is_mended(tmp_path, server):
    with Relay("link", tmp_path, [server.getsockname()[1]]) as relay:
        near, far = connect(relay, server, b"hello")
        with near, far:
            relay.cut()
            wait_for(lambda: psutil.Process(relay.pid).status() == psutil.STATUS_STOPPED)
            near.sendall(b"late")
            assert not select.select([far], [], [], 0.3)[0]
            relay.mend()
            assert far.recv(100) == b"late"
