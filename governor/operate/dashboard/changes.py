"""The commands that change something. Each is posted twice: to learn what it would do, and then to do it."""

from collections.abc import Mapping
from dataclasses import dataclass

from flask import Flask, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from governor.app.settings import store_of
from governor.errors import ConfigurationError
from governor.model.keys import digest
from governor.model.policy import unknown
from governor.model.rates import SECOND, microseconds
from governor.operate.binding import find_longer_pause
from governor.operate.dashboard.source import Source, key_in, status_of
from governor.operate.dashboard.words import span
from governor.operate.purge import stop_matching
from governor.operate.results import LimitStatus, PolicyStatus
from governor.operate.view import counted
from governor.store.declarer import rate_text
from governor.store.names import Typed
from governor.store.overrides import Overrides

FIELDS = ("policy", "key", "duration", "limit", "rate", "where", "label_digest")
_NOTICES = {
    "pause": ("Paused, but no task has had that key yet. Check its spelling.", "Paused."),
    "resume": ("Nothing was held there, so nothing changed.", "Resumed."),
    "set": ("", "The limit is set."),
    "unset": ("There was no such override, so nothing changed.", "The override is removed."),
    "purge": ("No waiting task matched.", "Purged {tasks}."),
    "stop_purge": ("That purge had already ended, so nothing changed.", "The purge is stopped."),
}


@dataclass(frozen=True)
class Change:
    source: Source
    action: str
    key: Typed | None
    fields: Mapping[str, str]

    def preview(self) -> dict[str, object]:
        """What the confirmation says. Bad input is refused here, before anyone is asked."""
        state = status_of(self.source, self.fields["policy"], self.key)
        facts: dict[str, object] = {"policy": state, "count": state["waiting"]}
        if duration := self.fields["duration"]:
            if not (length := microseconds(duration, f"a {self.action}")):
                raise ConfigurationError("give a time above 0, or leave it empty")
            facts["length"] = span(length / SECOND)
            facts["longer_pause"] = find_longer_pause(state, duration)
        if self.action == "set":
            facts["rate"] = self._format_override(_limit(state, self.fields["limit"]))
        if self.action == "stop_purge":
            facts["purges"] = [
                hold for hold in state["holds"] if hold["kind"] == "purge" and self._has_label(hold["key"])
            ]
        if self.action == "purge":
            selection = self.source.select(state["name"], key=self.key, where=self._where())
            facts |= {"selection": selection, "count": selection.count}
        return facts

    def make(self) -> int:
        """Returns how many things it changed."""
        source, policy, key, limit = self.source, self.fields["policy"], self.key, self.fields["limit"] or None
        duration = self.fields["duration"] or None
        match self.action:
            case "pause":
                return source.pause(policy, key=key, duration=duration)
            case "resume":
                return source.resume(policy, key=key)
            case "set":
                return bool(source.set(policy, self.fields["rate"], limit=limit, key=key))
            case "unset":
                return source.unset(policy, limit=limit, key=key)
            case "stop_purge":
                name = status_of(source, policy, None)["name"]
                return stop_matching(store_of(source.app), name, lambda purge: self._has_label(purge.label))
            case _:
                return source.purge(policy, key=key, where=self._where(), duration=duration)

    def _has_label(self, label: str | None) -> bool:
        """A purge's label may be masked, so the form names it by the label's digest and not by its values."""
        return digest(label or "") == self.fields["label_digest"]

    def _format_override(self, limit: LimitStatus) -> str:
        """The rate that `set` will store, since a bare number takes the period that is in force."""
        overrides = Overrides(store_of(self.source.app), self.fields["policy"])
        _, _, rate = overrides.resolve_override(self.fields["rate"], limit["name"], self.key, own_period=True)
        return rate_text(rate) + " at once" * (limit["algorithm"] == "concurrency")

    def _where(self) -> dict[str, str] | None:
        name, equals, value = self.fields["where"].partition("=")
        if self.fields["where"] and not (equals and name.strip()):
            raise ConfigurationError("write the argument as NAME=VALUE, such as campaign=42")
        return {name.strip(): value.strip()} if equals else None


def add(site: Flask, source: Source, allowed: bool) -> None:
    @site.post(f"/<any({', '.join(_NOTICES)}):action>")
    def change(action: str) -> ResponseReturnValue:
        if not allowed:
            abort(403, "This dashboard is read-only. Start it with --allow-changes.")
        form = {name: request.form.get(name, "") for name in FIELDS}
        fields = {name: text if name in ("policy", "limit") else text.strip() for name, text in form.items()}
        try:
            wanted = Change(source, action, key_in(form), fields)
            if not request.form.get("confirmed"):
                return render_template("confirm.html", action=action, form=form, **wanted.preview())
            count = int(wanted.make())
        except ConfigurationError as error:
            state = status_of(source, form["policy"], None)
            return render_template("retry.html", action=action, form=form, policy=state, error=str(error)), 400
        return redirect(url_for("policy", name=form["policy"], done=action, count=count), 303)


def notice(query: Mapping[str, str]) -> str:
    """What a change did. The address carries no words, so a link cannot put its own on the page."""
    action, count = query.get("done", ""), query.get("count", "")
    if action not in _NOTICES or not (count.isdecimal() and len(count) < 15):
        return ""
    return _NOTICES[action][int(count) > 0].format(tasks=counted(int(count), "task"))


def _limit(policy: PolicyStatus, name: str) -> LimitStatus:
    limits = {limit["name"]: limit for limit in policy["limits"]}
    if name not in limits:
        raise ConfigurationError(unknown("limit", name, limits))
    if policy["key"] and not limits[name]["keyed"]:
        raise ConfigurationError(f"all keys share {name!r}: choose a limit with a key, or leave the key empty")
    return limits[name]
