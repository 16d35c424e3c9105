"""A refunded admission is not a start."""

from operator import itemgetter
from types import SimpleNamespace

from governor import FixedWindow, SlidingWindowLog
from governor.operate import status
from governor.operate.metrics import FleetCollector
from governor.store.records import Ask, Unused
from governor.store.store import nonce
from tests.store.bench import Bench


def create_requests(bench, count, **arguments):
    demand = bench.demand(**arguments)
    return [(nonce(), demand.text, demand.lane("qq")) for _ in range(count)]


def admit_and_refund(bench, count):
    requests = create_requests(bench, count)
    charged_at, _ = bench.store.batch([], requests)
    for _ in range(2):  # a repeated refund has no effect
        bench.store.batch([Unused(demand, call_id, charged_at) for call_id, demand, _ in requests], [])


def get_admitted_count(bench):
    return status.read(bench.store, "api")["admitted"]


def test_admitted_excludes_refunds(shared_redis):
    bench = Bench(shared_redis, FixedWindow("10/d"))
    assert bench.admitted(3) == 3
    admit_and_refund(bench, 2)
    assert get_admitted_count(bench) == 3
    assert (bench.admitted(12), get_admitted_count(bench)) == (7, 10)


def test_prometheus_counter_does_not_decrease(shared_redis):
    bench, samples = Bench(shared_redis, FixedWindow("10/d")), []
    governor = SimpleNamespace(status=lambda: {"policies": [status.read(bench.store, "api")]})
    for step in (lambda: bench.admitted(3), lambda: admit_and_refund(bench, 2), *[bench.ask] * 3):
        step()
        [counter] = (one for one in FleetCollector(governor).collect() if one.name == "governor_admitted")
        samples.append(counter.samples[0].value)
    assert samples == [3, 5, 5, 5, 6]


def test_expired_charge_counts_once_if_renewed_and_not_at_all_if_refused(shared_redis):
    bench = Bench(shared_redis, FixedWindow("10/d"))

    def renew_charge(answer):
        return bench.store.gate(Ask(bench.demand().text, nonce(), stale=answer.time))

    renewed = renew_charge(bench.ask())
    assert (renewed.outcome, get_admitted_count(bench)) == ("ok", 1)
    bench.overrides.pause()
    assert (renew_charge(renewed).outcome, get_admitted_count(bench)) == ("wait", 0)


def test_refund_in_batch_does_not_hide_change_of_key_rate(shared_redis):
    bench = Bench(shared_redis, SlidingWindowLog(itemgetter("plan"), key="k"))
    [(call_id, demand, _)] = requests = create_requests(bench, 1, k=1, plan="9/d")
    charged_at, _ = bench.store.batch([], requests)
    assert bench.at(1).admitted(3, k=1, plan="10/d") == 3
    refunds = [Unused(demand, call_id, charged_at)]
    assert bench.at(2).store.batch(refunds, create_requests(bench, 4, k=1, plan="1/d"))[1] == 0
