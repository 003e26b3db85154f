from tests.support.stack import ROOT


def test_the_example_shop(mongo_url, stack, start):
    start(OUTBOX_HANDLERS="examples.shop")
    shop = stack.run("python", ROOT / "examples/shop.py", mongo_url)
    assert shop.wait() == 0
    assert "cannot sell 4: no order, and no event" in shop.log
    assert "revenue 9950 cents, 2 shipments" in shop.log
