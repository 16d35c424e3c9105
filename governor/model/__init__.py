"""Rates, limits and policies. Knows nothing of Redis or Celery."""
