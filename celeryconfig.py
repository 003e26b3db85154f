"""This deployment's Celery settings, on top of the defaults in outbox/celery/application.py.

The outbox's own settings are environment variables: see docs/reference/settings.md.
"""

# Flower shows each delivery only while this is on.
worker_send_task_events = True
