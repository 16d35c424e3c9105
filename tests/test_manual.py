"""Holds the manual to the code: its names, messages, links and manifests, and the tutorial as it is written."""

import ast
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
import yaml

import governor
from governor import Governor, LeakyBucket, Policy
from governor.app.settings import limiter_address
from governor.operate import cli
from governor.operate.metrics import FleetCollector
from lab.deployment import ROOT
from lab.fleet import ENVIRONMENT
from lab.process import Process, until
from tests.test_docs import blocks

PAGES = sorted(ROOT.glob("docs/*.md"))


def read(page):
    return (ROOT / page).read_text()


def code(suffix):
    return [path.read_text() for path in sorted((ROOT / "governor").rglob(f"*.{suffix}"))]


def unnamed(names, text):
    """Those that are in no code span of the text."""
    spans = " ".join(re.findall(r"`([^`\n]+)`", text))
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", spans))


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"](docs/{page.name}) |" not in read("README.md")] == []


def test_links_lead_to_headings():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES):
        for target, anchor in re.findall(r"\]\(([\w./]*)#([^)]+)\)", read(page)):
            headings = re.findall(r"(?m)^#+ (.*)", read(page.parent / (target or page.name)))
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_the_reference_has_every_name_parameter_and_setting():
    methods = {name: method for name, method in inspect.getmembers(Governor, inspect.isfunction) if name[0] != "_"}
    public = {name: getattr(governor, name) for name in governor.__all__}
    names = {*public, *methods}
    for name, value in (public | methods).items():
        if name not in ("Grant", "Decision", "GovernedTask") and inspect.isfunction(getattr(value, "__init__", None)):
            value = value.__init__
        if inspect.isfunction(value):
            names |= {one.name for one in inspect.signature(value).parameters.values() if one.kind != one.VAR_KEYWORD}
    settings = re.findall(r'\b(?:setting|switch)\([\w.]*app, "(\w+)"', "".join(code("py")))
    assert {"adaptive", "warmup", "everyone"} <= names and "park" in settings
    assert unnamed(names - {"self"} | {f"governor_{name}" for name in settings}, read("docs/reference.md")) == []


def test_every_command_is_listed_with_its_options():
    for name, command in cli.governor.commands.items():
        [row] = re.findall(rf"(?m)^\| (`{name}\b[^`]*`) \|", read("docs/operating.md").partition("\n## Where")[0])
        assert unnamed((one.opts[0] for one in command.params if one.opts[0].startswith("--")), row) == []


def test_the_head_of_core_lua_lists_every_key():
    head = read("governor/store/lua/lib/core.lua").partition("\n\n")[0]
    first_columns = " ".join(re.findall(r"(?m)^-- (.*?) +(?:hash|zset|set|string|list)\b", head))
    listed = re.findall(r"[a-z]+", first_columns) + re.findall(r"\b([a-z]+):[A-Z]", head)
    used = set(re.findall(r"prefix \.\. '([a-z]+)", "".join(code("lua"))))
    assert "tickets" in used and used - set(listed) == set()


def test_troubleshooting_quotes_real_messages():
    nodes = (node for source in code("py") for node in ast.walk(ast.parse(source)))
    said = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    tables = re.findall(r"(?m)^\| It says .*\n.*\n((?:\|.*\n)+)", read("docs/troubleshooting.md"))
    quotes = [quote for row in "".join(tables).splitlines() for quote in re.findall("`(.+?)`", row.split("|")[1])]
    assert len(quotes) > 30
    assert [part for quote in quotes for part in quote.split("…") if part.strip() not in said] == []


@pytest.mark.parametrize("page", ["concepts", "order", "vendors"])
def test_a_pages_policies_can_be_defined(app, page):
    names = {"app": app, "__name__": page}
    source = "".join(blocks(f"docs/{page}.md"))
    exec(source, names)
    [policy] = (value for value in names.values() if isinstance(value, Policy))
    assert Governor(app).try_acquire(policy, {"tenant": 7, "tokens": 500, "seats": 3})


def test_the_settings_for_another_broker_name_the_limiter(app):
    exec(*blocks("docs/brokers.md"), {"app": app})
    assert "redis.example.com" in str(limiter_address(app))


def test_the_kubernetes_recipe_fits_together(app):
    worker, exporter, scaler = yaml.safe_load_all(*blocks("docs/kubernetes.md", "yaml"))
    assert scaler["spec"]["scaleTargetRef"]["name"] == worker["metadata"]["name"]
    for spec in (worker["spec"], exporter["spec"]):
        assert spec["selector"]["matchLabels"] == spec["template"]["metadata"]["labels"]

    pod = exporter["spec"]["template"]
    command = pod["spec"]["containers"][0]["command"]
    name, *arguments = command[command.index("governor") + 1 :]
    options = cli.governor.commands[name].make_context(name, arguments).params
    assert options == {"host": "0.0.0.0", "port": int(pod["metadata"]["annotations"]["prometheus.io/port"])}

    triggers = [trigger["metadata"] for trigger in scaler["spec"]["triggers"]]
    assert all(isinstance(value, str) for trigger in triggers for value in trigger.values())  # KEDA takes only text
    asked = {series for trigger in triggers for series in re.findall(r'(\w+)\{policy="(\w+)"\}', trigger["query"])}
    families = FleetCollector(Governor(app, [Policy("mail", LeakyBucket("1/s"), queues=["mail"])])).collect()
    served = {(sample.name, sample.labels.get("policy")) for family in families for sample in family.samples}
    assert len(asked) == 3 and asked <= served  # with no worker up, or it could not scale from none


@pytest.mark.chaos
def test_the_tutorial(redis, stack, tmp_path):
    """All but its `sh` blocks, which install, serve and clean up. It must print what it shows, figures aside."""
    files, script, shown = iter(["tasks.py", "send.py", "tasks.py"]), ["set -e"], []
    for language, block in re.findall(r"```(python|console)\n(.*?)```", read("docs/tutorial.md"), re.DOTALL):
        if language == "python":
            script.append(f"cat >{next(files)} <<'END'\n{block.replace('6390', str(redis.port))}END")
        else:
            script += re.findall(r"(?m)^\$ (.*)", block)
            shown += [line for line in block.splitlines() if line.strip(" .─") and not line.startswith("$")]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "100"}
    shell = stack.enter_context(Process(["bash", "-c", "\n".join(script)], tmp_path / "out", ENVIRONMENT | path))
    until(lambda: not shell.alive, 600)

    def shape(line):
        return re.sub(r"\d[\d,.:]*[smh]?", "N", line).split()

    printed = [shape(line) for line in shell.log().splitlines()]
    assert shell.popen.returncode == 0, shell.log()
    assert [line for line in shown if shape(line) not in printed] == [], shell.log()
