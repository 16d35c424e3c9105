import json
from types import SimpleNamespace

import pytest
from celery import Celery
from hypothesis import given, settings
from hypothesis import strategies as st

from governor import (
    Concurrency,
    ConfigurationError,
    DemandError,
    FixedWindow,
    GovernedTask,
    LeakyBucket,
    Policy,
    SlidingWindowCounter,
    TokenBucket,
    settle,
)
from governor.app.catalog import Binding
from governor.model.demand import Demand
from governor.model.keys import label
from governor.model.policy_file import load_policies

FILE = """
[policy.mail]
queues = ["mail", "mail.*"]
fair_by = "tenant"
max_wait = "5m"
max_waiting = 10
on_outage = "allow"
limits = [
  { algorithm = "token_bucket", rate = "50/s", burst = 5, refill = "interval" },
  { algorithm = "concurrency", n = 2, key = "tenant" },
]
"""
SAME = Policy(
    "mail",
    TokenBucket("50/s", burst=5, refill="interval"),
    Concurrency(2, key="tenant"),
    queues=["mail", "mail.*"],
    fair_by="tenant",
    max_wait=300,
    max_waiting=10,
    on_outage="allow",
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(text, encoding="utf-8"):
        path = tmp_path_factory.getbasetemp() / "policies.toml"
        path.write_bytes(text.encode(encoding))
        return load_policies(path)

    return load


def test_a_file_reads_the_same_however_it_was_saved_or_typed(load):
    typed = (
        FILE.replace("token_bucket", "Token Bucket").replace("50/s", " 50 Per Second").replace("interval", "INTERVAL")
    )
    assert load(FILE) == load(FILE.replace("\n", "\r\n"), "utf-8-sig") == load(typed) == [SAME]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("token_bucket", "tokn_bucket", "policy 'mail': limits, entry 1: unknown algorithm 'tokn_bucket'; did you mean 'token_bucket'"),  # noqa: E501
        ("queues", "queus", "policy 'mail': unknown field 'queus'; did you mean 'queues'"),
        ("50/s", "fifty", "policy 'mail': limits, entry 1: 'fifty' is not a rate"),
        ("burst", "slots", "token_bucket has no field 'slots'"),
        ("n = 2,", "", "entry 2: the field 'n' is missing"),
        ("= 10", "= -1", "policy 'mail': max_waiting must be"),
        ("policy.mail", "policy.mail.bulk", "needs quotes"),
        ("policy.", "polcy.", "did you mean 'policy'"),
        ("]\nfair", "\nfair", "not valid TOML"),
    ],
)  # fmt: skip
def test_errors_name_the_file_the_policy_and_the_field(load, old, new, words):
    with pytest.raises(ConfigurationError, match=r"policies\.toml: ") as caught:
        load(FILE.replace(old, new))
    assert words in str(caught.value)


def test_another_encoding_is_named(load):
    with pytest.raises(ConfigurationError, match="UTF-8"):
        load(FILE, "utf-16")


values = st.recursive(
    st.booleans()
    | st.integers()
    | st.sampled_from([0.5, "5/s", "", "a.b", "leaky_bucket", "concurrency", "token_bucket"]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


def fields(*names):
    return st.dictionaries(st.sampled_from(names), values, max_size=2)


@settings(max_examples=400)
@given(
    fields("queues", "tasks", "fair_by", "max_wait", "max_waiting", "on_outage", "shadow", "limits"),
    st.sampled_from(["leaky_bucket", "token_bucket", "sliding_window_counter"]),
    fields("algorithm", "rate", "key", "cost", "name", "burst", "refill", "warmup", "slots", "n"),
)
def test_any_file_is_policies_or_a_clear_error(load, policy, algorithm, limit):
    limit = ", ".join(f"{k} = {json.dumps(v)}" for k, v in ({"algorithm": algorithm, "rate": "5/s"} | limit).items())
    lines = {"limits": f"[{{ {limit} }}]"} | {name: json.dumps(value) for name, value in policy.items()}
    try:
        [loaded] = load("[policy.p]\n" + "\n".join(f"{name} = {value}" for name, value in lines.items()))
        assert all(limit.rule for limit in loaded.limits.values())
    except ConfigurationError as error:
        assert "policy 'p'" in str(error)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Policy("", LeakyBucket(1)),
        lambda: Policy("p"),
        lambda: Policy("p", "10/s"),
        lambda: Policy("p", LeakyBucket(1, name="a"), FixedWindow(1, name="a")),
        lambda: Policy("p", LeakyBucket(1), on_outage="drop"),
        lambda: LeakyBucket("5/s", cost=6),
        lambda: LeakyBucket("5/s", cost=float("nan")),
        lambda: TokenBucket("5/s", burst=0),
        lambda: SlidingWindowCounter("5/s", slots=1001),
        lambda: Concurrency(0),
    ],
)
def test_what_cannot_work_is_refused_at_definition(make):
    with pytest.raises(ConfigurationError):
        make()


def test_default_names_survive_a_change_of_rate_algorithm_or_order():
    before = Policy("p", FixedWindow("9/d"), TokenBucket(9, cost="tokens", key="org.id"), Concurrency(1))
    after = Policy("p", LeakyBucket("1/s"), LeakyBucket("5/d"))
    assert list(before.limits) == ["rate", "tokens-per-org.id", "concurrency"]
    assert list(after.limits) == ["rate-2", "rate"]


def test_a_key_is_found_however_it_was_passed():
    def run(order, tenant="a", **extra): ...

    def demand(source, *args, **kwargs):
        return (
            Binding([Policy("p", LeakyBucket(1, key=source))], SimpleNamespace(run=run, name="task"))
            .demand(args, kwargs)
            .entries[0]
            .keys
        )

    assert (
        demand("tenant", 0)
        == demand("tenant", 0, "a")
        == demand("tenant", order=0, tenant="a")
        != demand("tenant", 0, "b")
    )
    assert demand("order.shop", {"shop": "a"}) == demand("order.shop", SimpleNamespace(shop="a")) == demand("tenant", 0)
    assert demand("region", 0, region="a") == demand(lambda a: a["order"][1], "xa") == demand("tenant", 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"k": "x" * 65_537, "n": 1}, "65,536"),
        ({"k": object(), "n": 1}, "no stable text"),
        ({"k": 1, "n": 1e13}, "1e12"),
        ({"k": 1}, "'n' is not in"),
    ],
)
def test_input_past_the_limits_is_refused(arguments, words):
    with pytest.raises(DemandError, match=f"policy 'p'.*{words}"):
        Demand.of([Policy("p", LeakyBucket(1, key="k", cost="n"))], arguments)


def test_labels_mask_what_looks_like_a_secret():
    assert [label(text) for text in ("acme", "example.com", "안녕")] == ["acme", "example.com", "안녕"]
    for shown in (
        label("sk-live-abc"),
        label("a1b2c3d4e5f6a7b8c9d0e1f2"),
        label("https://u:p@host"),
        label("abc", "api_key"),
    ):
        assert shown.startswith("***")


def test_direct_and_eager_calls_are_not_limited_and_need_no_redis():
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.task_always_eager = True

    @app.task(base=GovernedTask, rate_limit="1/d", shared=False)
    def double(n):
        settle(tokens=5)
        return 2 * n

    assert [double(1), double.apply([2]).get(), double.delay(3).get(), double.map([4]).apply().get()] == [2, 4, 6, [8]]
