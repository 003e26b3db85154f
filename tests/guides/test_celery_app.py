from tests.support.stack import READY


def test_the_guide_to_your_own_celery_app(guide):
    reader = guide("celery-app")
    worker = reader.start("worker", until=READY, OUTBOX_MONGO_URL=None, OUTBOX_BROKER_URL=None)
    task_id = reader.run("checkout.py").split()[-1]
    worker.wait_for_log("reserved stock for order 42")
    worker.wait_for_log("sent the invoice for order 42")
    worker.wait_for_log(f"shop.send_invoice[{task_id}] succeeded")
    reader.finish()
