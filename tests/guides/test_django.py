from tests.support.stack import READY


def test_the_guide_to_django(guide, db):
    reader = guide("django")
    worker = reader.start("worker", until=READY, OUTBOX_MONGO_URL=None, OUTBOX_BROKER_URL=None)
    reader.run("checkout.py")
    worker.wait_for_log("the till holds 1990")
    worker.wait_for_log(f"sent the receipt for {db.shop_order.find_one()['_id']}")
    reader.finish()
