"""Plain Celery is the oracle: in each scenario, every governed task has the outcome that it has without a limiter."""

import random

import pytest

from tests.parity.cases import BACKLOG
from tests.parity.comparison import find_differences
from tests.parity.covering_array import build_covering_array
from tests.parity.dimensions import DIMENSIONS, SQS, Scenario
from tests.parity.runner import run_scenario

SCENARIOS = [Scenario(row) for row in build_covering_array(DIMENSIONS)]
SAMPLE_SEED = 20
SERVER_FIXTURES = {"redis": None, "rabbitmq3": "rabbitmq", "rabbitmq4": "rabbitmq4", "quorum3": "rabbitmq"}
SERVER_FIXTURES |= {"quorum4": "rabbitmq4", "sqs": "sqs", "sqs_fifo": "sqs"}


def select_sample(scenarios, seed):
    """One scenario on each of three servers, among those that need no freeze and no second RabbitMQ."""
    shuffled = random.Random(seed).sample(scenarios, len(scenarios))
    quick = [scenario for scenario in shuffled if scenario.event != "freeze"]
    quick = [scenario for scenario in quick if scenario.staging == "none" or scenario.broker in {"redis", *SQS}]
    return [
        next(scenario for scenario in quick if SERVER_FIXTURES[scenario.broker] == fixture)
        for fixture in (None, "rabbitmq4", "sqs")
    ]


def create_parameters():
    sample = select_sample(SCENARIOS, SAMPLE_SEED)
    for scenario in SCENARIOS:
        fixture = SERVER_FIXTURES[scenario.broker]
        group = [pytest.mark.xdist_group(fixture)] if fixture else []
        yield pytest.param(scenario, id=scenario.id, marks=group if scenario in sample else pytest.mark.chaos)


@pytest.mark.parametrize("scenario", list(create_parameters()))
def test_governed_tasks_have_the_outcomes_of_plain_tasks(scenario, request, redis, tmp_path):
    servers = {"backend": redis}
    if fixture := SERVER_FIXTURES[scenario.broker]:
        servers["production"] = request.getfixturevalue(fixture)
        if scenario.staging != "none":
            other_fixture = {"rabbitmq": "rabbitmq4", "rabbitmq4": "rabbitmq"}.get(fixture, fixture)
            servers["staging"] = request.getfixturevalue(other_fixture)

    plain, governed, deferred_names = run_scenario(scenario, servers, tmp_path)

    assert all(len(plain[name].runs) == 1 and plain[name].state == "SUCCESS" for name in BACKLOG)
    if differences := find_differences(scenario, plain, governed):
        pytest.fail("\n".join(["governed outcomes differ from plain ones:", *differences]), pytrace=False)
    assert BACKLOG.keys() & deferred_names if scenario.limits_intake else BACKLOG.keys() <= deferred_names
