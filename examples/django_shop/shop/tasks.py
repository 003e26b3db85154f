from celery import shared_task

from shop.models import Order


@shared_task
def send_receipt(order_id):
    """An ordinary task. It may run twice, so its effect is safe to repeat."""
    Order.objects.filter(pk=order_id).update(receipt_sent=True)
