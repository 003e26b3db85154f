"""The kind `task`: a Celery task of the application, which its own workers run."""
