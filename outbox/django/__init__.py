"""The outbox for Django on django-mongodb-backend."""
