"""Imports point one way. Those inside functions count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["errors", "signals", "threads", "model", "store", "admit", "app", "fleet", "operate", "client", "governor"]
FRONT_ENDS = {"governor.operate.cli", "governor.operate.metrics"}  # they use the client, as a user's code does
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "governor").rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


def layer(module):
    return "client" if module in FRONT_ENDS else module.removeprefix("governor.").partition(".")[0]


def test_no_circle_of_imports():
    TopologicalSorter({module: FILES.keys() & imports_of(module) for module in FILES}).prepare()


def test_no_module_imports_from_a_layer_above_its_own():
    upward = [
        f"{module} imports {other}"
        for module in FILES
        for other in FILES.keys() & imports_of(module)
        if LAYERS.index(layer(other)) > LAYERS.index(layer(module))
    ]
    assert upward == []


@pytest.mark.parametrize(("name", "foreign"), [("model", {"redis", "celery", "kombu"}), ("store", {"celery", "kombu"})])
def test_the_lower_layers_know_nothing_of_the_systems_above(name, foreign):
    used = {other.partition(".")[0] for module in FILES if layer(module) == name for other in imports_of(module)}
    assert not used & foreign
