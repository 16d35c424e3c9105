"""The one way to be admitted. Knows nothing of Celery."""
