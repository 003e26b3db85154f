"""Users' own brokers: Celery tasks and kombu exchanges."""
