"""The Celery side: the app, its three tasks, and all that one worker process runs."""
