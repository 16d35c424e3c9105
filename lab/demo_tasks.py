"""The demo's other contestants: the same call under Celery's own `rate_limit`, and under a policy that learns."""

from contextlib import suppress

from governor import GovernedTask, LeakyBucket, Policy, RetryAfter
from worker.app import app
from worker.tasks import post


@app.task(rate_limit="20/s")
def send_sms(to: str, text: str) -> None:
    with suppress(RetryAfter):  # the vendor counts the 429
        post("/sms", to=to, text=text)


@app.task(base=GovernedTask, policy=Policy("sms", LeakyBucket("20/s"), adaptive=True))
def send_sms_adaptively(to: str, text: str) -> None:
    post("/sms", to=to, text=text)
