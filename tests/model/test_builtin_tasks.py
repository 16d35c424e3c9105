"""Only Celery's built-in tasks are exempt, and only from policies that do not name them."""

import subprocess
import sys

import pytest
from celery import Celery

from governor import ConfigurationError, GovernedTask, LeakyBucket, Policy
from governor.app.catalog import Catalog
from governor.app.task import BUILTIN_TASK_NAMES

API = Policy("api", LeakyBucket("1/s"))
BY_QUEUE = Policy("queue", LeakyBucket("1/s"), queues=["celery"])
BY_PATTERN = Policy("pattern", LeakyBucket("1/s"), tasks=["*"])


def run_task():
    pass


def get_policy_names(app, task_name, *policies):
    catalog = Catalog(app)
    catalog.add(policies)
    catalog.validate()
    task = app.tasks[task_name]
    binding = catalog.binding(task, "celery")
    assert not binding or task in catalog.tasks()
    return [policy.name for policy in binding.policies] if binding else []


def test_the_builtin_names_are_those_that_celery_registers():
    # A separate process, because other tests change which shared tasks are registered in this one.
    program = """
import celery.contrib.testing.tasks
print(*celery.Celery().tasks)
"""
    assert set(subprocess.check_output([sys.executable, "-c", program], text=True).split()) == BUILTIN_TASK_NAMES


def test_a_user_task_with_the_celery_prefix_has_every_kind_of_policy(app):
    app.task(name="celery.send_sms", base=GovernedTask, policy=API, rate_limit="5/s")(run_task)
    expected = ["api", "celery.send_sms", "pattern", "queue"]
    assert get_policy_names(app, "celery.send_sms", BY_QUEUE, BY_PATTERN) == expected


@pytest.mark.parametrize("name", sorted(BUILTIN_TASK_NAMES - {"celery.ping"}))
def test_a_builtin_task_is_exempt_from_app_wide_policies(name):
    app = Celery(set_as_current=False, task_cls=type("Base", (GovernedTask,), {"policy": API}))
    app.conf.update(task_default_rate_limit="5/s", task_annotations={"*": {"rate_limit": "2/s", "policy": API}})
    assert get_policy_names(app, name, BY_QUEUE, BY_PATTERN) == []


def test_a_policy_that_names_a_builtin_task_applies(app):
    policy = Policy("cleanup", LeakyBucket("1/s"), tasks=["celery.backend_cleanup"])
    assert get_policy_names(app, "celery.backend_cleanup", policy, BY_QUEUE) == ["cleanup"]


def test_an_annotation_that_names_a_builtin_task_applies(app):
    app.conf.task_annotations = {"celery.backend_cleanup": {"policy": API}}
    assert get_policy_names(app, "celery.backend_cleanup", BY_QUEUE) == ["api"]


def test_a_replacement_for_a_builtin_task_has_only_its_own_policy(app):
    app.finalize()
    app.tasks.unregister("celery.backend_cleanup")
    app.task(name="celery.backend_cleanup", base=GovernedTask, policy=API)(run_task)
    assert get_policy_names(app, "celery.backend_cleanup", BY_QUEUE, BY_PATTERN) == ["api"]


def test_a_policy_on_the_map_task_is_rejected(app):
    with pytest.raises(ConfigurationError, match="put the policy on the task that is mapped"):
        get_policy_names(app, "celery.map", Policy("maps", LeakyBucket("1/s"), tasks=["celery.map"]))
