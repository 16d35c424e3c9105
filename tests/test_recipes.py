"""The LLM, FastAPI and crawler recipes, with the vendors' own SDKs against a stand-in on loopback."""

import re
import sys
import time
from itertools import pairwise

import httpx
import pytest

from lab.api import Api
from lab.deployment import ROOT
from lab.process import Process, free_port, listens, until
from tests.support import SLACK, failure
from worker.quotas import Bucket, Window

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
THREADS = ("--pool", "threads", "--concurrency", "25")


def recipe(mark, api=None):
    """With its SDK pointed at the stand-in."""
    [source] = (block for block in BLOCKS if mark in block)
    if api:
        url = api.url + "/v1" * ("OpenAI" in mark)
        assert source.count("(max_retries=0)") == 1
        source = source.replace("(max_retries=0)", f"(max_retries=0, base_url={url!r}, api_key='none')")
    return source


def quotas(sdk, kind=Bucket, period=60):
    """Those that the recipes are written for."""
    counts = {"requests": 500, "tokens": 90_000}
    if sdk == "Anthropic":
        counts = {"requests": 1000, "input-tokens": 450_000, "output-tokens": 90_000}
    return {name: kind(count * period / 60, period) for name, count in counts.items()}


@pytest.mark.parametrize("sdk", ["OpenAI", pytest.param("Anthropic", marks=pytest.mark.chaos)])
def test_a_429_is_waited_out_once_and_a_spent_account_fails_at_once(fleet, stack, sdk):
    api = stack.enter_context(Api(quotas(sdk)))
    fleet.define(recipe(f".{sdk}(", api))
    fleet.start(1, *THREADS)
    [warm] = fleet.send("complete", [("a", "warm")], ignore_result=False)
    assert warm.get(60) == "done"
    requests = api.quotas["requests"]
    requests.take(time.time(), requests.left(time.time()) + 1.5 * requests.count / 60)  # another client empties it
    [result] = fleet.send("complete", [("a", "hello")], ignore_result=False)
    assert result.get(30) == "done"
    refused, served = api.calls[1:]
    assert not refused.served and served.at - refused.at >= 1

    api.spent = True
    [result] = fleet.send("complete", [("a", "spent")], ignore_result=False)
    assert "429" in str(failure(result))
    assert len(api.calls) == 4


@pytest.mark.chaos
@pytest.mark.parametrize("kind", [Bucket, Window])
@pytest.mark.parametrize("sdk", ["OpenAI", "Anthropic"])
def test_a_halved_quota_is_followed_with_replies_that_take_seconds(fleet, stack, sdk, kind):
    api = stack.enter_context(Api(quotas(sdk, kind, period=6), delay=(1, 5)))
    fleet.define(recipe(f".{sdk}(", api))
    fleet.start(2, *THREADS)
    fleet.send("complete", [(n % 3, str(n), 50) for n in range(700)])
    until(lambda: len(api.calls) > 50, 60)
    api.cut(0.5)
    settled = (time.time() // 6 + 2) * 6
    time.sleep(settled + 30 - time.time())
    calls = [call for call in api.calls if settled <= call.at < settled + 30]
    served = [call.prompt for call in api.calls if call.served]
    refused, used = sum(not call.served for call in calls), sum(call.served for call in calls)
    print(f"{refused} of {len(calls)} refused, {used / (5 * api.quotas['requests'].limit):.0%} used")
    assert refused <= 0.01 * len(calls)
    assert used > 50 and len(served) == len(set(served))
    assert "ERROR" not in fleet.log()


@pytest.mark.chaos
def test_fastapi_answers_and_a_refusal_holds_the_tasks_too(fleet, stack):
    api, port = stack.enter_context(Api(quotas("OpenAI"))), free_port()
    fleet.define(recipe(".OpenAI(", api) + recipe(".AsyncOpenAI(", api))
    fleet.start(1, *THREADS)
    stack.enter_context(
        Process([sys.executable, "-m", "uvicorn", "tasks:web", "--port", str(port)], fleet.folder / "web.log", {})
    )
    until(lambda: listens(port), 60)
    web = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False))
    assert web.post("/chat/a", json={"prompt": "hello"}).json() == "done"
    assert web.post("/chat/a", json={"prompt": "x" * 300_000}).status_code == 413
    api.quotas["requests"].take(time.time(), 530)
    response = web.post("/chat/a", json={"prompt": "again"})
    assert response.status_code == 503 and int(response.headers["Retry-After"]) >= 3
    [result] = fleet.send("complete", [("a", "task")], ignore_result=False)
    assert result.get(30) == "done"
    assert [call.served for call in api.calls] == [True, False, True]


def test_the_crawler_obeys_each_hosts_robots_txt(fleet):
    client = """
from types import SimpleNamespace as Thing
def get(url):
    if url.endswith("robots.txt"):
        return Thing(status_code=200 if "slow" in url else 404, text="User-agent: *\\nCrawl-delay: 1.5\\nDisallow: /x")
    record(url)
    return Thing(status_code=200)
http = Thing(get=get)
"""
    fleet.define(client + recipe("RobotFileParser"))
    fleet.start(1)
    fleet.send("crawl", [(f"https://{host}.example", ["/a", "/x", "/b"]) for host in ("slow", "open")])
    fleet.wait(5)
    for host, delay, pages in (("slow", 2, 2), ("open", 1, 3)):
        starts = [record.at for record in fleet.records() if host in record.n]
        assert len(starts) == pages
        assert all(later - earlier >= delay - SLACK for earlier, later in pairwise(starts))
