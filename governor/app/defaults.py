"""Lets keys and costs see the defaults of a pydantic model, which a message carries only as the dict that was sent."""

import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from governor.app.signatures import signature_of


def model_readers(task: Any) -> dict[str, Callable[[Any], Any]]:
    """For each argument that is annotated with a model, what turns the value sent into one with defaults."""
    function = inspect.unwrap(task.run)
    readers: dict[str, Callable[[Any], Any]] = {}
    for name, parameter in signature_of(task).parameters.items():
        hint = parameter.annotation
        with suppress(Exception):  # one at a time, since another may name what only a type checker imports
            holder = type("Holder", (), {"__annotations__": {name: hint}})
            hint = typing.get_type_hints(holder, function.__globals__)[name]
        choices = typing.get_args(hint) if type(None) in typing.get_args(hint) else [hint]
        if models := [choice for choice in choices if hasattr(choice, "model_validate")]:
            context = {"celery_app": task.app, "celery_task_name": task.name}  # as Celery gives its validators
            readers[name] = partial(_read, partial(models[0].model_validate, context=context))
    return readers


def _read(validate: Callable[[Any], Any], sent: Any) -> Any:
    return _wrap(sent, cache(lambda: validate(sent)))


def _wrap(sent: Any, model: Callable[[], Any]) -> Any:
    if isinstance(sent, dict):
        return _WithDefaults(sent, model)
    if isinstance(sent, list):
        return [_wrap(item, partial(_part, model, place)) for place, item in enumerate(sent)]
    return sent


class _WithDefaults(dict[Any, Any]):
    """The dict that was sent, so a key's text stays the same. The model is built only to find what the dict lacks."""

    def __init__(self, sent: dict[Any, Any], model: Callable[[], Any]) -> None:
        super().__init__({name: _wrap(value, partial(_part, model, name)) for name, value in sent.items()})
        self.__model = model

    def __missing__(self, name: Any) -> Any:
        try:
            value = _part(self.__model, name)
        except Exception:  # no such field, or the task is going to fail on this argument anyway
            raise KeyError(name) from None
        return _wrap(_plain(value), lambda: value)

    def __getattr__(self, name: str) -> Any:
        with suppress(KeyError):
            if not name.startswith("_"):
                return self[name]
        raise AttributeError(name)

    def get(self, name: Any, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def _part(model: Callable[[], Any], name: Any) -> Any:
    whole = model()
    if not hasattr(whole, "model_dump"):
        return whole[name]
    aliases = {
        alias: field
        for field, info in type(whole).model_fields.items()
        for alias in getattr(info.validation_alias, "choices", [info.validation_alias])
        if isinstance(alias, str)
    }
    if callable(value := getattr(whole, aliases.get(name, name))):
        raise KeyError(name)
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.model_dump() if hasattr(value, "model_dump") else value
