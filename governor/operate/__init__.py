"""The `celery governor` commands."""
