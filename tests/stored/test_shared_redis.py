"""The scripts of the last release, on state with fractional amounts that this one wrote."""

import importlib.util
import subprocess
from operator import itemgetter
from pathlib import Path

import pytest

from governor import FixedWindow, LeakyBucket, SlidingWindowCounter, SlidingWindowLog, TokenBucket
from governor.store.records import Answer, encode
from governor.store.store import nonce
from tests.conftest import require
from tests.store.bench import Bench

RELEASE = "fe00994"
BURSTING = [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter]


@pytest.fixture(scope="module")
def run_released_script(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    command = ["git", "archive", "--output", directory / "store.tar", f"{RELEASE}:governor/store"]
    require(subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0, f"commit {RELEASE}")
    subprocess.run(["tar", "-xf", "store.tar"], cwd=directory, check=True)

    spec = importlib.util.spec_from_file_location("released_scripts", directory / "scripts.py")
    bundler = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bundler)
    bundler.files = lambda package: directory

    def run_script(bench, name, *arguments):
        return bench.redis.eval(bundler.script(name).source, 1, bench.store.prefix, bench.now, *arguments)

    return run_script


def count_admitted(run_script, bench, count, **arguments):
    demand = bench.demand(**arguments).text
    replies = [run_script(bench, "ask", demand, "", nonce(), "", "") for _ in range(count)]
    return sum(Answer.parse(reply).outcome == "ok" for reply in replies)


@pytest.mark.parametrize("limit", BURSTING)
@pytest.mark.parametrize("source", ["definition", "override", "function"])
def test_both_releases_share_fractional_budget(shared_redis, run_released_script, limit, source):
    rate = {"definition": "0.0109/d", "override": "1/d", "function": itemgetter("plan")}[source]
    bench = Bench(shared_redis, limit(rate, key="k", cost="usd"))
    if source == "override":
        bench.overrides.set("0.0109/d")
    assert bench.admitted(10, k=1, plan="0.0109/d", usd=0.00042) == 10
    old_count = count_admitted(run_released_script, bench, 9, k=1, plan="0.0109/d", usd=0.001)
    new_count = bench.admitted(9, k=1, plan="0.0109/d", usd=0.00042)
    assert old_count >= 5
    assert 0.01 - 0.00042 <= 0.001 * old_count + 0.00042 * (10 + new_count) <= 0.0109


@pytest.mark.parametrize("limit", [*BURSTING, LeakyBucket])
@pytest.mark.parametrize("budget", [1, 10**9])
def test_released_status_reads_fractional_state(shared_redis, run_released_script, limit, budget):
    """It asks when the whole budget is free, which fails if the stored amounts do not sum exactly."""
    bench = Bench(shared_redis, limit(f"{budget}/s", cost="usd"))
    for index in range(1, 40):
        assert bench.at(index * 0.06).admitted(1, usd=budget * 0.0001234567 * index + 1e-7) == 1
        bench.grant.settle(usd=budget * 0.0001 * index + 1e-7)
        assert b'"used"' in run_released_script(bench, "usage", "api", encode(["usd"]), "")


def test_queue_entry_has_demand_that_released_workers_can_parse(shared_redis):
    bench = Bench(shared_redis, FixedWindow(itemgetter("plan"), key="k"))
    demand = bench.demand(k=1, plan="5/d")
    bench.park("task", k=1, plan="5/d", extra={"demand": demand.with_send_time(bench.now).text})
    assert [turn.demand for turn in bench.sync().turns] == [demand.text]
