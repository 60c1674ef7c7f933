"""The Celery worker. Run it with `celery --app worker.app worker`."""
