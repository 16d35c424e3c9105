"""Picks tasks by their arguments. Values compare as keys do, so 42 and "42" are the same."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kombu.serialization import prepare_accept_content

from governor.app.catalog import Binding
from governor.app.message import Parcel
from governor.app.signatures import signature_of
from governor.errors import ConfigurationError, DemandError
from governor.model.keys import digest, key_text, label
from governor.model.limits import Concurrency, check_source
from governor.model.policy import MAX_LIMITS, Policy

_WORDS = {"true": True, "false": False, "null": None, "None": None}  # a person can type only text


def read_where(where: object) -> tuple[dict[str, list[str]], list[str]]:
    """For each argument, the digests of the values that match; and the same in words that may be shown."""
    if not isinstance(where, Mapping) or not 0 < len(where) <= MAX_LIMITS:
        raise ConfigurationError(f'where must give 1 to {MAX_LIMITS} arguments, as in {{"campaign": 42}}')
    digests, labels = {}, []
    for name, value in where.items():
        check_source(name if isinstance(name, str) else "", "each name in where")
        try:
            text = key_text(value)
        except TypeError as error:
            raise ConfigurationError(f"where {name!r}: {error}") from None
        digests[name] = [digest(one) for one in (text, key_text(_WORDS.get(text, text)))]
        labels.append(f"{name}={label(text, name)}")
    return digests, labels


def parameters_of(tasks: Iterable[Any]) -> dict[str, list[str]]:
    signatures = {task.name: signature_of(task).parameters.values() for task in tasks}
    return {name: [p.name for p in each if p.kind <= p.POSITIONAL_OR_KEYWORD] for name, each in signatures.items()}


class Selector:
    def __init__(self, app: Any, where: Mapping[str, Sequence[str]]) -> None:
        self._app, self._wanted = app, list(where.values())
        self._accept = prepare_accept_content(app.conf.accept_content)
        # As the keys of limits, arguments are read just as a policy reads them: by position, by default or by path.
        limits = [Concurrency(1, key=path, name=str(n)) for n, path in enumerate(where)]
        self._policies = [Policy("where", *limits)] if limits else []
        self._bindings: dict[str, Binding] = {}
        self.parameters: dict[str, Sequence[str]] = {}
        """Of tasks that this app lacks, as `parameters_of` gave them in one that has them."""

    def matches(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool | None:
        """None if that cannot be told."""
        task = self._app.tasks.get(name)
        if name not in self._bindings:
            self._bindings[name] = Binding(self._policies, task)
        if task is None:
            kwargs = {**dict(zip(self.parameters.get(name, ()), args, strict=False)), **kwargs}
        try:
            entries = self._bindings[name].demand(args, kwargs).entries
        except DemandError:
            return None if task is None else False
        keys = [charge.key for entry in entries for charge in entry.charges]
        return all(key in wanted for key, wanted in zip(keys, self._wanted, strict=True))

    def matches_message(self, message: object) -> bool | None:
        """It is decoded only if the app accepts its content type."""
        try:
            parcel = Parcel.read(message)
            body = parcel.message(self._accept).decode()
            if isinstance(body, Mapping):  # Celery's first protocol
                return self.matches(
                    parcel.headers.get("task") or body["task"], body.get("args", ()), body.get("kwargs", {})
                )
            return self.matches(parcel.headers["task"], body[0], body[1])
        except Exception:
            return None
