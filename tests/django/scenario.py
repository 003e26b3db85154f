"""Django can be set up only once in a process, so test_django.py runs this as a script."""

import os
from decimal import Decimal

import django
import pytest
from celery import Celery
from django.conf import settings

MONGO = {"ENGINE": "django_mongodb_backend", "HOST": os.environ["OUTBOX_MONGO_URL"]}
settings.configure(
    DATABASES={"default": MONGO, "sql": {"ENGINE": "django.db.backends.sqlite3"}},
    DEFAULT_AUTO_FIELD="django_mongodb_backend.fields.ObjectIdAutoField",
    INSTALLED_APPS=["outbox.django"],
)
django.setup()

from django.db import connection, models  # noqa: E402
from django_mongodb_backend import transaction  # noqa: E402
from pymongo import MongoClient  # noqa: E402

from outbox import ConfigurationError, Outbox  # noqa: E402
from outbox.django import handler, publish  # noqa: E402
from outbox.django.database import mongo_url  # noqa: E402
from outbox.testing import assert_not_published, assert_published, drain  # noqa: E402


class Account(models.Model):
    cents = models.IntegerField(default=0)

    class Meta:
        app_label = "shop"


class Order(models.Model):
    account = models.ForeignKey(Account, models.CASCADE)
    total = models.DecimalField(max_digits=8, decimal_places=2)
    scan = models.FileField(default="scans/1.pdf")

    class Meta:
        app_label = "shop"


db = connection.database
account = Account.objects.create()

with pytest.raises(RuntimeError), transaction.atomic():  # noqa: PT012
    publish("order.paid", Order.objects.create(account=account, total=1))
    raise RuntimeError
assert_not_published(db)
mail = Celery(broker=os.environ["OUTBOX_BROKER_URL"]).signature("mail")
with MongoClient(MONGO["HOST"]) as own_client:
    for outbox in (Outbox(db), Outbox(own_client[db.name])):
        with pytest.raises(RuntimeError), transaction.atomic():  # noqa: PT012
            outbox.publish("order.paid")
            outbox.enqueue(mail)
            raise RuntimeError
assert db.outbox_events.count_documents({}) == 0

with transaction.atomic():
    order = Order.objects.create(account=account, total=Decimal("19.90"))
    publish("order.paid", order, ordering_key=order.pk)
    assert_not_published(db)
fields = {"id": order.pk, "account_id": account.pk, "total": "19.90", "scan": "scans/1.pdf"}
assert_published(db, "order.paid", payload=fields)
publish("order.seen", Order.objects.only("total").get())
assert_published(db, "order.seen", payload={"id": order.pk, "total": "19.90"})

committed = []


@handler("ledger", keys="order.paid", transactional=True)
def book(event, session):
    assert session is connection.session
    with transaction.atomic():
        Account.objects.update(cents=models.F("cents") + 5)
        publish("order.booked")
    transaction.on_commit(lambda: committed.append((event.attempt, Account.objects.get().cents)))
    transaction.on_commit(lambda: 1 / 0)
    if event.attempt == 1:
        raise RuntimeError


assert len(drain(db).failed) == 1
assert drain(db, retry_now=True).failed == ()
assert (Account.objects.get().cents, committed) == (5, [(2, 5)])
assert_published(db, "order.booked")

tries = []


@handler("contended", keys="fee", transactional=True)
def charge(event):
    mine = Account.objects.get()
    tries.append(event.attempt)
    transaction.on_commit(lambda: tries.append("committed"))
    if len(tries) == 1:
        db.shop_account.update_one({}, {"$inc": {"cents": 100}})  # It has no session.
    mine.cents += 1
    mine.save()


publish("fee")
assert drain(db).failed == ()
assert (Account.objects.get().cents, tries) == (106, [1, 1, "committed"])


async def awaiting(event):
    pass


with pytest.raises(ConfigurationError, match="no async transactions"):
    handler("async", keys="#", transactional=True)(awaiting)
with pytest.raises(ConfigurationError, match="must take"):
    handler("none", keys="#", transactional=True)(lambda: None)
with pytest.raises(ConfigurationError, match="'sql' is sqlite"):
    publish("a", using="sql")

for given, url in [
    ({"HOST": "", "PORT": 27018}, "mongodb://localhost:27018/shop"),
    ({"HOST": "a,b:1,[::1]", "PORT": 2}, "mongodb://a:2,b:1,[::1]:2/shop"),
    ({"HOST": "mongodb+srv://a.example", "PORT": 2}, "mongodb+srv://a.example/shop"),
    (
        {"HOST": "a,b", "USER": "ada", "PASSWORD": "p@ss", "OPTIONS": {"tls": True}},
        "mongodb://ada:p%40ss@a,b/shop?tls=true&authSource=admin",
    ),
    ({"HOST": "mongodb://u:p@a/users?w=1"}, "mongodb://u:p@a/shop?w=1&authSource=users"),
    ({"HOST": "mongodb+srv://u:p@a.example/"}, "mongodb+srv://u:p@a.example/shop"),
]:
    blank = {"NAME": "shop", "PORT": "", "USER": "", "PASSWORD": "", "OPTIONS": {}}
    connection.settings_dict.update(blank | given)
    assert mongo_url() == url, mongo_url()
print("all held")
