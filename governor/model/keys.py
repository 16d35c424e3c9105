"""Keys: what makes two the same, and how much of one may be shown."""

import re
from base64 import urlsafe_b64encode
from collections.abc import Mapping, Set
from enum import Enum
from hashlib import blake2b

MAX_KEY = 65_536  # characters
_SECRET_NAME = re.compile(r"key|token|secret|passw|credential|auth(?!or\b)", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"^(sk|pk|rk|gh.|xox.)[-_]|^bearer |://[^/]*@|(?=\w*\d)(?=\w*[a-z])\w{20}", re.IGNORECASE)


def digest(text: str | bytes) -> str:
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return urlsafe_b64encode(blake2b(data, digest_size=12).digest()).decode()


def key_text(value: object) -> str:
    """42 and "42" are one key, since a web handler, a task and the command line each have their own idea of type."""
    if type(value) in (str, int):
        return str(value)
    if isinstance(value, Enum):
        value = value.value
    if value is None:
        return "\0None"
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, Mapping):
        return repr(sorted(map(key_text, value.items())))
    if isinstance(value, Set):
        return repr(sorted(map(key_text, value)))
    if isinstance(value, list | tuple):
        return repr([key_text(part) for part in value])
    kind = type(value)
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
        raise TypeError(f"a {kind.__name__} has no stable text")
    return str(value)


def label(text: str, source: object = None) -> str:
    """A key as `status` shows it: short, and masked if it or its argument's name looks like a secret."""
    if _SECRET_VALUE.search(text[:200]) or (
        isinstance(source, str) and source != "key" and _SECRET_NAME.search(source)
    ):
        return f"***{digest(text)[:6]}"
    text = text.removeprefix("\0").encode(errors="replace").decode()
    return text if len(text) <= 60 else text[:57] + "..."
