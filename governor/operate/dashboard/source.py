"""All that the dashboard asks of `Operator`, which imports this package and so cannot be imported by it."""

from collections.abc import Mapping
from typing import Any, Protocol

from governor.errors import ConfigurationError
from governor.operate.dashboard.words import is_stand_in
from governor.operate.results import Found, Page, PolicyStatus, Selection, Status
from governor.store.names import Typed


class Source(Protocol):
    app: Any

    def status(self, policy: str | None = None, *, key: object = None) -> Status: ...
    def find(self, task_id: str) -> Found | None: ...
    def waiting(self, policy: str, *, key: object = None, limit: int = ..., cursor: str | None = None) -> Page: ...
    def select(self, policy: str, *, key: object = None, where: Mapping[str, object] | None = None) -> Selection: ...
    def purge(
        self, policy: str, *, key: object = None, where: Mapping[str, object] | None = None, duration: str | None = None
    ) -> int: ...
    def pause(self, policy: str, *, key: object = None, duration: str | None = None) -> bool: ...
    def resume(self, policy: str, *, key: object = None) -> bool: ...
    def set(self, policy: str, rate: str, *, limit: str | None = None, key: object = None) -> str: ...
    def unset(self, policy: str, *, limit: str | None = None, key: object = None) -> int: ...


def key_in(fields: Mapping[str, str]) -> Typed | None:
    """A form's key is read as the command line's is. Only an empty field means the whole policy."""
    text = fields.get("key", "")
    if is_stand_in(text.strip()):
        raise ConfigurationError("that key is masked or cut short: type its whole value")
    return Typed(text.strip() or text) if text else None


def status_of(source: Source, policy: str, key: Typed | None) -> PolicyStatus:
    for state in source.status(policy, key=key)["policies"]:
        return state
    raise ConfigurationError("Every limit is off, since governor_enabled is False.")
