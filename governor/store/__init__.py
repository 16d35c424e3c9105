"""Limiter state and the line, in Redis. Knows nothing of Celery."""
