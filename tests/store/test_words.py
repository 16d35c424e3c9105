"""The enums in `records.py` and the words in the Lua agree."""

import re
from pathlib import Path

import pytest

import governor.store
from governor.store.records import Fate, Outcome, Ruling, Standing

LUA = Path(governor.store.__file__).parent / "lua"


def code(name):
    return re.sub(r"--.*", "", (LUA / f"{name}.lua").read_text())


def results(text):
    """The words that it yields, leaving out those that it only compares with or builds a key from."""
    return set(re.findall(r"(?:return|and|or|=(?<![=~]=)|answer_of\()\s*'([a-z_]+)'(?!\s*\.\.)", text))


def function(name, called):
    return re.search(rf"^local function {called}\(.*?^end", code(name), re.DOTALL | re.MULTILINE)[0]


def standings():
    # `rejected` passes through from the record of a borrower's verdict.
    passed_on = set(re.findall(r"how == '(\w+)' and how\b", code("lib/arrivals")))
    return results(code("lib/arrivals")) | results(function("sync", "join_all")) | passed_on


def fates():
    text = function("lib/lending", "fates")
    return results(text) | set(re.findall(r"how == '(\w+)' and how\b", text))


def rulings():
    return results(function("lib/decision", "judge") + function("lib/charges", "cancel") + code("enter"))


def outcomes():
    return set(re.findall(r"^  (\w+) = \{ kept", code("lib/attempts"), re.MULTILINE))


@pytest.mark.parametrize(
    ("enum", "words"), [(Standing, standings), (Fate, fates), (Ruling, rulings), (Outcome, outcomes)]
)
def test_both_sides_have_the_same_words(enum, words):
    assert words() == {member.value for member in enum if member is not Outcome.UNSETTLED}  # Redis never hears that one
