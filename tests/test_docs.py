"""Runs the examples in the README and the docs."""

import re

import pytest

from governor.model.policy_file import load_policies
from lab.deployment import ROOT
from lab.process import until
from tests.support import assert_held, status

CLIENTS = """
from types import SimpleNamespace as Thing
def send(sender, to, text):
    refused = to == 0 and not os.path.exists("refused") and open("refused", "w")
    record(to, "refused" if refused else "start")
    return Thing(status_code=429 if refused else 200, headers={})
provider = Thing(send=send)
http = Thing(get=lambda url: record(url) or Thing(status_code=200))
"""


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


SMS, *_, DJANGO, MOVING = (CLIENTS + block for block in blocks("docs/recipes.md"))  # test_recipes.py has the rest


def test_the_readme(fleet, redis):
    first, second = blocks("README.md")
    first = first.replace("redis://localhost:6379/0", redis.url).replace('print("sending to", to)', "record(to)")
    fleet.define(first + second)
    fleet.start()
    fleet.send("send_sms", [(n, "hello") for n in range(25)])
    fleet.send("summarise", [("a", "text", 900)])
    assert_held(fleet, 25, 10)
    assert status(fleet, "llm")["admitted"] == 1


def test_sms(fleet):
    fleet.define(SMS)
    fleet.start()
    fleet.send("send_sms", [(n % 4, n, "hello") for n in range(12)])
    assert_held(fleet, 12, 4)
    assert fleet.seen("refused") == ["0"]


def test_django(fleet, redis):
    (fleet.folder / "shop.py").write_text('CELERY_GOVERNOR_NAMESPACE = "shop"')
    fleet.define(DJANGO + "assert sync_order.delay_on_commit")
    fleet.start(env={"DJANGO_SETTINGS_MODULE": "shop"})
    fleet.send("sync_order", range(12))
    assert_held(fleet, 12, 5)
    assert redis.client.exists("{shop}:1:policy:tasks.sync_order")


def test_moving_from_rate_limit(fleet):
    fleet.define(MOVING)
    fleet.start(2, "--prefetch-multiplier", "1")
    fleet.send("geocode", range(20))
    fleet.wait(20)
    until(lambda: status(fleet, "geocode-trial")["would_have_waited"])


def test_the_policy_file(tmp_path):
    (tmp_path / "policies.toml").write_text(blocks("docs/reference.md", "toml")[0])
    assert list(load_policies(tmp_path / "policies.toml")[0].limits) == ["rate", "daily", "concurrency-per-domain"]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    targets = [page.parent / link for link in re.findall(r"\]\((?!https:)([^)#]+)", text)]
    targets += [ROOT / "tests" / name for name in re.findall(r"`(\w+/test_\w+\.py)`", text)]
    assert [target for target in targets if not target.exists()] == []
