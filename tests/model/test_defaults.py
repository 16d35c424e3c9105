import json

import pytest
from celery import Celery
from pydantic import BaseModel, Field

from governor import DemandError, Policy, TokenBucket
from governor.app.catalog import Binding
from governor.model.demand import Demand


class Line(BaseModel):
    weight: int = 3


class Order(BaseModel):
    units: int = 100
    max_tokens: int = Field(50, alias="maxTokens")
    first: Line = Line()
    gift: Line | None = Field(None, alias="Gift")
    lines: list[Line] = Field(default_factory=lambda: [Line(weight=8)])


def plain(n, order: Order): ...
def optional(n, order: Order | None = None): ...
def quoted(n: "Unimported", order: "Order"): ...  # noqa: F821, UP037
def unquoted(n: Unimported, order: Order | None) -> Unimported: ...  # noqa: F821
def bound(self, n, order: Order): ...


def demand(function, sent, **options):
    app = Celery(set_as_current=False)
    pydantic = function is not unquoted  # Celery's own wrapper cannot read that one
    task = app.task(pydantic=pydantic, bind=function is bound, shared=False, autoretry_for=[OSError])(function)
    return Binding([Policy("p", TokenBucket("999/s", **options))], task).demand([0, sent], {})


@pytest.mark.parametrize("function", [plain, optional, quoted, unquoted, bound])
@pytest.mark.parametrize(
    ("source", "sent", "cost"),
    [
        ("order.units", {}, 100),
        ("order.units", {"units": 4}, 4),
        ("order.max_tokens", {}, 50),
        ("order.maxTokens", {}, 50),
        ("order.max_tokens", {"maxTokens": 6}, 6),
        ("order.first.weight", {}, 3),
        ("order.first.weight", {"first": {}}, 3),
        ("order.Gift.weight", {"Gift": {}}, 3),
        ("order.lines.0.weight", {}, 8),
        (lambda a: a["order"]["units"], {}, 100),
        (lambda a: a["order"].get("units", 1), {}, 100),
        (lambda a: a["order"].get("copy", 1), {}, 1),
        (lambda a: a["order"].first.weight, {}, 3),
        (lambda a: sum(line["weight"] for line in a["order"]["lines"]), {"lines": [{}, {"weight": 1}]}, 4),
        (lambda a: len(json.dumps(a["order"])), {}, 2),
    ],
)
def test_a_models_default_is_seen(function, source, sent, cost):
    assert demand(function, sent, cost=source).entries[0].charges[0].cost == cost * 1000


def test_a_whole_model_as_a_key_is_still_what_was_sent():
    sent = {"lines": [{}]}
    policy = Policy("p", TokenBucket("999/s", key="order"))
    assert demand(plain, sent, key="order").text == Demand.of([policy], {"order": sent}).text


@pytest.mark.parametrize(("source", "sent"), [("order.typo", {}), ("order.units", {"first": 5}), ("order.units", None)])
def test_what_the_model_cannot_give_fails_the_task(source, sent):
    with pytest.raises(DemandError, match="is not in the arguments"):
        demand(optional, sent, cost=source)
