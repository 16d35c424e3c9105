"""Keys' names as Redis keeps them, and which key an operator means."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from governor.errors import ConfigurationError
from governor.model.demand import stored_name
from governor.model.keys import digest, key_text, label
from governor.model.policy import Policy, unknown
from governor.model.rates import brief


class Typed(str):
    """A key from the command line, where `tenant=7` names one."""


class Key(NamedTuple):
    name: str | None = None
    digest: str = ""
    """Empty for the whole policy."""
    label: str = ""

    @property
    def named(self) -> str:
        return f"{stored_name(self.name)}={self.digest}" if self.name else self.digest


def describe(policy: Policy) -> dict[str, Any]:
    """The policy's part of `keynames`; see names.lua. `all` says of each name whether it is an argument's."""
    of = {stored_name(limit): stored_name(name) for limit, name in policy.key_names.items()}
    paths = {source for what, source in policy.sources() if what != "cost" and isinstance(source, str)}
    names = [*policy.key_names.values(), *filter(None, [policy.fair_name])]
    fair = {"fair": stored_name(policy.fair_name)} if policy.fair_name else {}
    return {"of": of, "all": {stored_name(name): name in paths for name in names}} | fair


class Names:
    """`stored` is None for a policy that only 0.1.0 has declared. Its keys can only be given bare."""

    def __init__(self, policy: str, stored: bytes | None) -> None:
        fields = json.loads(stored or '{"of": {}, "all": {}}')
        self._policy, self._known = policy, stored is not None
        self._is_path = {unquote(name): is_path for name, is_path in fields["all"].items()}
        self.of = {unquote(limit): unquote(name) for limit, name in fields["of"].items()}

    def read(self, key: object, among: Collection[str] | None = None) -> Key:
        """A bare value takes the one name that is possible: of `among` if that is given, else of the policy."""
        if key is None:
            return Key()
        try:
            name, value = self._split(key)
            if name is None and self._known:
                name = self._only(sorted(self._is_path if among is None else among))
            elif name is not None and name not in self._is_path:
                raise ConfigurationError(unknown("key name", name, self._is_path))
        except ConfigurationError as error:
            raise ConfigurationError(f"policy {self._policy!r}: {error}") from None
        text = key_text(value)
        shown = label(text, name if name and self._is_path.get(name) else None)
        return Key(name, digest(text), f"{name}={shown}" if name else shown)

    def member(self, key: Key) -> str:
        """How holds and purges spell a key: bare where there is only one name, as 0.1.0 does."""
        return key.named if len(self._is_path) > 1 else key.digest

    def _split(self, key: object) -> tuple[str | None, object]:
        if isinstance(key, Mapping):
            if len(key) != 1:
                raise ConfigurationError('give one key, as in {"tenant": 7}')
            [(name, value)] = key.items()
            return str(name), value
        if not isinstance(key, str):
            return None, key
        for name in self._is_path:
            if key.startswith(f"{name}="):
                if not isinstance(key, Typed):
                    raise ConfigurationError(f"a key with its name is written {{{name!r}: VALUE}}, not as text")
                return name, key[len(name) + 1 :]
        # A mistyped name must not pass for a value. Base64's padding and a URL's query do not look like one.
        if isinstance(key, Typed) and self._known and (match := re.fullmatch(r"([\w.-]+)=([^=].*)", key)):
            return match[1], match[2]
        return None, key

    def _only(self, choices: list[str]) -> str:
        if not choices:
            raise ConfigurationError("it has no keys")
        if len(choices) > 1:
            typed = " or ".join(f"{name}=VALUE" for name in choices)
            raise ConfigurationError(f"say which key is meant: {typed}; in Python, {{{brief(choices[0])}: VALUE}}")
        return choices[0]
