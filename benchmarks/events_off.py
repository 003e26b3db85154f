"""A Celery configuration without task events, and so without Flower."""

worker_send_task_events = False
