import time

import pytest
import redis

from tests.support.stack import READY
from tests.support.waiting import wait_for


def launch(stack, command, offset):
    clock = stack.folder / "clock"
    clock.write_text(str(offset))
    return stack.fork("chaos.launch", "-A", "tasks", command, CHAOS_CLOCK=clock)


def set_clock(stack, offset):
    (stack.folder / "draft").write_text(str(offset))
    (stack.folder / "draft").replace(stack.folder / "clock")


@pytest.mark.parametrize("offset", [600, -600])
def test_a_node_with_a_wrong_clock_leads_and_delivers_beside_a_right_one(site, stack, offset):
    wrong = launch(stack, "worker", offset)
    launch(stack, "beat", offset)
    site.start(workers=0, beat=False)
    stack.workers.append(wrong)
    assert site.leader() is wrong
    lease = site.lease()
    stack.worker().wait_for_log(READY)
    site.receiver.respond = lambda request: time.sleep(0.6) or 200  # recovery runs meanwhile

    site.publish(150)
    site.wait_until_done()

    stamp = wrong.log.partition(": INFO/outbox")[0].rpartition("[")[2]
    logged = time.mktime(time.strptime(stamp, "%Y-%m-%d %H:%M:%S,%f"))
    assert logged - time.time() == pytest.approx(offset, abs=240)
    assert site.lease().owner == lease.owner
    assert site.count(attempts=1) == 150
    for request in site.receiver.requests:
        assert int(request.headers["webhook-timestamp"]) == pytest.approx(time.time(), abs=240)
    site.assert_each_arrived_once()


def test_beat_goes_on_ticking_when_its_clock_is_set_back(site, stack):
    launch(stack, "beat", 0)
    wait_for(lambda: site.depth("poll"))

    set_clock(stack, -600)

    with redis.Redis.from_url(stack.env["OUTBOX_BROKER_URL"]) as client:
        for task in ("poll", "recover") * 5:
            client.delete(site.settings.queue_name(task))
            wait_for(lambda task=task: site.depth(task), timeout=30)
