from outbox import Retry
from outbox.django import handler
from shop.models import Account


@handler("ledger", keys=["order.paid"], transactional=True)
def book(event):
    order = event.json()
    account, _ = Account.objects.get_or_create(customer=order["customer"])
    account.cents += order["cents"]
    account.save()
    if account.cents < 0:  # raising rolls the save back, so the retry does not book twice
        raise Retry("the refund is ahead of its payment", after="1s")
