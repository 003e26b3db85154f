import signal
import socket
import sys
import threading

import psutil
import pytest

from outbox.local.ports import free_port
from outbox.local.process import Process, ProcessError
from tests.support.processes import descendants, wait_until_gone


def python(tmp_path, code):
    return Process("child", [sys.executable, "-uc", code], log_path=tmp_path / "child.log")


def test_children_and_grandchildren_end_with_a_killed_parent(tmp_path):
    code = f"""
import pathlib, time
from outbox.local.process import Process
log = pathlib.Path({str(tmp_path / "inner.log")!r})
Process("sh", ["sh", "-c", "sleep 600 & echo up; wait"], log_path=log).start().wait_for_log("up")
print("started")
time.sleep(600)
"""
    with python(tmp_path, code) as parent:
        parent.wait_for_log("started")
        family = descendants(parent.pid)
        assert len(family) == 3  # the child, its child and the guard
        parent.signal(signal.SIGKILL)
        wait_until_gone(family)


def test_a_child_outlives_the_thread_that_started_it(tmp_path):
    child = python(tmp_path, "import time; time.sleep(0.3); print('still here')")
    thread = threading.Thread(target=child.start)
    thread.start()
    thread.join()
    assert (child.wait(), child.log) == (0, "still here\n")
    child.kill()


def test_stop_kills_a_child_that_ignores_it_and_a_restart_has_a_fresh_log(tmp_path):
    code = "import signal, time; signal.signal(15, signal.SIG_IGN); print('up'); time.sleep(600)"
    with python(tmp_path, code) as child:
        child.wait_for_log("up")
        first = child.pid
        assert child.stop(timeout=0.1) == -signal.SIGKILL
        assert not psutil.pid_exists(first)
        child.start().wait_for_log("up")
        assert child.log == "up\n"


def test_an_early_end_is_reported_with_the_log(tmp_path):
    with (
        python(tmp_path, "raise SystemExit('no such disk')") as child,
        pytest.raises(ProcessError, match=r"(?s)ended with code 1.*no such disk"),
    ):
        child.wait_for_log("ready")


def test_a_port_is_given_out_once_and_never_while_in_use():
    port = free_port()
    assert free_port(preferred=port) != port
    with socket.create_server(("127.0.0.1", 0)) as listener:
        taken = listener.getsockname()[1]
        assert free_port(preferred=taken) != taken
