from django.db import models


class Order(models.Model):
    customer = models.CharField(max_length=100)
    cents = models.IntegerField()
    receipt_sent = models.BooleanField(default=False)


class Account(models.Model):
    customer = models.CharField(max_length=100, primary_key=True, db_column="_id")
    cents = models.IntegerField(default=0)
