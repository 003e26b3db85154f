"""Django can be set up only once in a process, so test_django.py runs this as a script."""

import os
from contextlib import closing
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
from outbox.settings import Settings  # noqa: E402
from outbox.store import Store  # noqa: E402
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


def workers_store(**given):
    blank = {"PORT": "", "USER": "", "PASSWORD": "", "OPTIONS": {}}
    connection.settings_dict.update(blank | given)
    return closing(Store.connect(Settings(mongo_url=mongo_url()).changed(mongo_timeout=60)))


# The user is defined in `admin`, and not in the database that NAME gives.
user, address = db.name, ":".join(map(str, db.client.address))
db.client.admin.command("createUser", user, pwd="p@ss", roles=[])
login = {"HOST": address, "USER": user, "PASSWORD": "p@ss"}
for given in [
    login | {"OPTIONS": {"authMechanism": "SCRAM-SHA-256", "appName": "shop"}},
    login | {"HOST": [db.client.address[0]], "PORT": str(db.client.address[1])},
    {"HOST": f"mongodb://{user}@{address}", "PASSWORD": "p@ss"},
    {"HOST": f"mongodb://{user}:p%40ss@{address}/admin"},
]:
    with workers_store(**given) as store:
        users = store.collections.db.command("connectionStatus")["authInfo"]["authenticatedUsers"]
        assert (store.collections.db.name, users) == (db.name, [{"user": user, "db": "admin"}])
db.client.admin.command("dropUser", user)

kerberos = {"authMechanism": "GSSAPI", "authMechanismProperties": {"SERVICE_NAME": "a,b"}}
with workers_store(**login, OPTIONS=kerberos) as store:
    credentials = store.collections.db.client.options.pool_options._credentials
    assert credentials.mechanism_properties.service_name == "a,b"
print("all held")
