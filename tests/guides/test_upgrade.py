from tests.formats.released import KEY, load_version_1
from tests.support.stack import READY
from tests.support.waiting import wait_for


def test_a_database_of_the_first_release_is_upgraded(guide, stack, db, receiver):
    load_version_1(db)
    stack.env |= {"OUTBOX_SECRET_KEY": KEY}
    # The stored address belongs to no server of this test.
    assert stack.run("outbox", "endpoint", "update", "hook", "--url", receiver.url()).wait() == 0
    page = guide("upgrade")
    page.run("outbox init")
    worker = page.start("worker")
    page.start("beat")
    worker.wait_for_log(READY)
    wait_for(lambda: not db.outbox_deliveries.find_one({"status": {"$in": ["PENDING", "CLAIMED"]}}))
    wait_for(lambda: db.outbox_pulses.count_documents({}) == 3)  # A tick, a poll and a recovery.
    page.run("outbox doctor")
    page.finish()
    assert len(receiver.requests) == 6
