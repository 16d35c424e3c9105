"""Celery in any process: tasks, policies, settings and messages."""
