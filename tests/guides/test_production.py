import stat

from outbox.local.ports import free_port
from tests.support.stack import READY


def test_the_first_machine(guide, stack, receiver):
    page = guide("production", replace={"8000": free_port()})
    page.replace["https://shop.example/hook"] = receiver.url("/hook")
    stack.env = {"OUTBOX_ALLOW_NETWORKS": "127.0.0.1", "OUTBOX_MONGO_TIMEOUT": "20"}
    page.run("outbox init")
    assert stat.S_IMODE((page.folder / ".env").stat().st_mode) == 0o600
    worker = page.start("worker")
    page.start("beat")
    page.start("outbox serve")
    worker.wait_for_log(READY)
    page.run("outbox doctor")
    page.run("outbox endpoint test")
    page.finish()
    assert [request.path for request in receiver.requests] == ["/hook"]
