from outbox.local.ports import free_port
from tests.support.queues import NO_AWS_ACCOUNT
from tests.support.waiting import wait_for

ON_AWS = "https://sqs.eu-west-1.amazonaws.com/123456789012/orders.fifo"


def test_both_consumers_read_the_payloads_in_order(
    guide, stack, kafka_topic, sqs_queue, sqs_server, db
):
    queue = sqs_queue(".fifo")
    keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
    stack.env |= NO_AWS_ACCOUNT | keys | {"AWS_ENDPOINT_URL": sqs_server.url}
    page = guide(
        "kafka-and-sqs",
        replace={
            f"{ON_AWS} ": f"{queue.url} --region eu-west-1 ",
            ON_AWS: queue.url,
            "outbox dev": f"outbox dev --port {free_port()} --flower-port {free_port()}",
            "127.0.0.1:9092 orders": f"{kafka_topic.servers} {kafka_topic.name}",
            "127.0.0.1:9092": kafka_topic.servers,
            '["orders"]': f'["{kafka_topic.name}"]',
        },
    )
    page.start("outbox dev")
    for command in ("add-kafka", "add-sqs", "outbox publish"):
        page.run(command)
    wait_for(lambda: db.outbox_events.count_documents({"status": "DONE"}) == 2)
    payloads = ['{"order": 7}', '{"order": 7, "carrier": "post"}']
    assert page.run("read_kafka.py").splitlines() == [f"order-7 {each}" for each in payloads]
    assert page.run("read_sqs.py").splitlines() == payloads
    page.finish()
