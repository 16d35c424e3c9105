import os
from pathlib import Path

from celery import Celery

from governor import Governor

REDIS_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379/0")

app = Celery("worker", broker=REDIS_URL, backend=REDIS_URL, include=["worker.tasks"])
app.conf.update(
    broker_connection_retry_on_startup=True,
    task_routes={"worker.tasks.send_mail": {"queue": "mail"}},
    governor_policy_file=str(Path(__file__).with_name("policies.toml")),
)
governor = Governor(app)
