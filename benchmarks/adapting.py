"""A vendor halves its quota without notice, and later restores it. Real workers, all calling through botocore."""

import time
from functools import partial

from benchmarks.rig import Figures, Rows, rig
from lab.api import Api
from lab.process import until
from worker.quotas import Bucket, Quota, Window

RATE, BEFORE, HALVED, AFTER = 40, 5, 30, 60  # calls a second; then the seconds of each phase

CLIENT = """
import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError
from governor import *

config = Config(retries={{"mode": {mode!r}, "total_max_attempts": 1}}, max_pool_connections=64, proxies={{}})
client = botocore.session.get_session().create_client(
    "dynamodb", "us-east-1", endpoint_url={url!r}, aws_access_key_id="a", aws_secret_access_key="b", config=config
)
"""
BOTOCORE = """
@app.task(bind=True, max_retries=None)
def call(self, n):
    try:
        client.list_tables()
    except ClientError:
        raise self.retry(countdown=0)
"""
GOVERNED = """
@app.task(base=GovernedTask, policy=Policy("api", LeakyBucket("{rate}/s"), adaptive={adaptive}))
def call(n):
    try:
        headers = client.list_tables()["ResponseMetadata"]["HTTPHeaders"]
    except ClientError as error:
        headers = error.response["ResponseMetadata"]["HTTPHeaders"]
        raise RetryAfter(headers if {observes} else headers["retry-after"])
    if {observes}:
        observe(headers)
"""
CONTENDERS = {
    "botocore's adaptive mode": ("adaptive", BOTOCORE),
    "a fixed rate": ("standard", GOVERNED.format(rate=RATE, adaptive=False, observes=False)),
    "adaptive, 429s only": ("standard", GOVERNED.format(rate=RATE, adaptive=True, observes=False)),
    "adaptive, headers": ("standard", GOVERNED.format(rate=RATE, adaptive=True, observes=True)),
}


def halve(kind: type[Quota], mode: str, task: str) -> Figures:
    with (
        Api({"requests": kind(RATE)}, delay=(0.05, 0.25)) as api,
        rig(CLIENT.format(mode=mode, url=api.url) + task, "--pool", "threads", "--concurrency", "8") as site,
    ):
        site.stage([n] for n in range(2 * RATE * (BEFORE + HALVED + AFTER)))()
        until(lambda: api.calls)
        time.sleep(BEFORE)
        api.cut(0.5)
        cut = time.time()
        time.sleep(HALVED)
        api.cut(1)
        restored = time.time()

        def served(start: float, end: float) -> float:
            return sum(call.served for call in api.calls if start <= call.at < end) / (end - start)

        while (waited := time.time() - restored) < AFTER and served(time.time() - 3, time.time()) < 0.95 * RATE:
            time.sleep(0.2)
        calls = [call for call in api.calls if cut <= call.at < restored]
    return {
        "refused, %": 100 * sum(not call.served for call in calls) / len(calls),
        "true quota used, %": 100 * served(cut, restored) / (RATE / 2),
        f"back at 95%, s (up to {AFTER})": waited,
    }


def adapting() -> Rows:
    return {
        f"{name}: {kind.__name__.lower()}": partial(halve, kind, *contender)
        for kind in (Bucket, Window)
        for name, contender in CONTENDERS.items()
    }
