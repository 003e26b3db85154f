from django.core.management import BaseCommand, CommandError
from django_mongodb_backend import transaction
from shop.models import Order
from shop.tasks import send_receipt

from outbox.django import enqueue, publish

LIMIT = 1_000_000


class Command(BaseCommand):
    help = "Record a customer's payments. A negative amount is a refund."

    def add_arguments(self, parser):
        parser.add_argument("customer")
        parser.add_argument("amounts", metavar="cents", type=int, nargs="+")

    def handle(self, customer, amounts, **options):
        for cents in amounts:
            with transaction.atomic():
                order = Order.objects.create(customer=customer, cents=cents)
                publish("order.paid", order)
                enqueue(send_receipt.s(str(order.pk)))
                if cents > LIMIT:
                    raise CommandError("over the limit: no order, no event and no receipt")
