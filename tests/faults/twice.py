"""For OUTBOX_HANDLERS: every message reaches the worker twice, as any broker may have it."""

from outbox.celery.transport.publisher import KombuPublisher

_publish = KombuPublisher.publish
KombuPublisher.publish = lambda self, claims: _publish(self, claims) | _publish(self, claims)
