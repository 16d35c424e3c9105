"""The task `call`, limited to a rate a second by us and by each peer."""

SIGNATURE = "n, key='', padding=''"
ALGORITHMS = ("LeakyBucket", "TokenBucket", "FixedWindow", "SlidingWindowLog", "SlidingWindowCounter")


def plain(options: str = "", body: str = "record(n)") -> str:
    return f"@app.task({options})\ndef call({SIGNATURE}):\n    {body}\n"


def by_base(limits: str, body: str = "record(n)") -> str:
    return "from governor import *\n" + plain(f"base=GovernedTask, policy=Policy('api', {limits})", body)


def by_queue(limits: str) -> str:
    return f"from governor import *\nGovernor(app, [Policy('api', {limits}, queues=['celery'])])\n" + plain()


# Each library defines wait(), which takes a permit and returns None, or else returns the seconds to wait.
# They use their exact algorithm, so that all contenders keep the same promise.
LIBRARIES = {
    "limits": """
from limits import RateLimitItemPerSecond, storage, strategies
limiter, quota = strategies.MovingWindowRateLimiter(storage.RedisStorage(URL)), RateLimitItemPerSecond({rate})
def wait():
    if not limiter.hit(quota):
        return limiter.get_window_stats(quota).reset_time - time.time()
""",
    "throttled-py": """
from throttled import RedisStore, Throttled, per_sec
limiter = Throttled("api", using="gcra", quota=per_sec({rate}, burst=max(2, {rate} // 50)), store=RedisStore(URL))
def wait():
    result = limiter.limit()
    if result.limited:
        return result.state.retry_after
""",
    "PyrateLimiter": """
import redis
from pyrate_limiter import Duration, Rate, RateItem, RedisBucket
bucket = RedisBucket.init([Rate({rate}, Duration.SECOND)], redis.Redis.from_url(URL), "api")
def wait():
    item = RateItem("api", bucket.now())
    if not bucket.put(item):
        return bucket.waiting(item) / 1000
""",
}
_WAYS = {
    "retry": plain(
        "max_retries=None",
        "if (seconds := wait()) is not None: raise call.retry(countdown=max(seconds, 0))\n    record(n)",
    ),
    "sleep": plain("", "while (seconds := wait()) is not None: time.sleep(max(seconds, 0.001))\n    record(n)"),
}
THROTTLE = "celery-throttle"


def peers(rate: int) -> dict[str, str]:
    return {
        "Celery `rate_limit`": plain(f"rate_limit='{rate}/s'"),
        **{
            f"{name} + {way}": text.format(rate=rate) + task
            for name, text in LIBRARIES.items()
            for way, task in _WAYS.items()
        },
        "celery-heimdall": "from celery_heimdall import HeimdallTask, RateLimit\n"
        + plain(f"base=HeimdallTask, heimdall={{'rate_limit': RateLimit(({rate}, 1)), 'key': 'api'}}"),
        THROTTLE: plain(),  # it limits the producer, through a dispatcher of its own
    }
