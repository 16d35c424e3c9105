"""What any release stored must open in this one."""

import pytest

from governor import Governor
from governor.model.demand import Demand
from governor.model.policy_file import load_policies
from governor.store.connection import Address
from governor.store.records import Ask
from governor.store.store import FORMAT, Store, nonce
from tests.stored.sample import APP, HERE, SETTINGS, load
from tests.support import await_waiting

every_sample = pytest.mark.parametrize(
    "path", [HERE / f"format-{n}.json" for n in range(1, FORMAT + 1)], ids=lambda p: p.stem
)


@every_sample
def test_parked_tasks_overrides_pauses_and_revocations(fleet, redis, path):
    load(path, redis.client)
    fleet.define(APP, **SETTINGS)
    governor = Governor(fleet.app)
    [policy] = governor.status("api")["policies"]
    assert (policy["holds"][0]["kind"], policy["overrides"]) == (
        "pause",
        [{"limit": "tenant", "key": "가", "rate": "9/d"}],
    )
    fleet.start(1)
    governor.resume("api")
    fleet.wait(3)
    await_waiting(fleet, 1)
    assert sorted(fleet.seen()) == ["0 가 {'governor_refusals': [0, 3]}", "1 가 None", "3 b None"]


@every_sample
def test_the_state_of_every_algorithm(redis, path):
    then = load(path, redis.client)
    store = Store(Address(nodes=(("127.0.0.1", redis.port),)), "governor", clock=lambda: then * 1_000_000)
    [entry] = Demand.of(load_policies(HERE / "policies.toml")[1:], {"n": 4}).entries
    answers = [store.gate(Ask(Demand([entry._replace(charges=[one])]).text, nonce())) for one in entry.charges]
    assert [(answer.outcome, answer.remaining) for answer in answers] == [("wait", 0)] + [("wait", 3)] * 5
