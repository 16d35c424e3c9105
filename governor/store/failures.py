"""Sorts redis-py's errors into ours. It does no I/O, so every driver can share it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from redis import exceptions

from governor.errors import Outage, StoreError
from governor.store.address import Address

FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
UNDECLARED_KEYS = (
    "this server refuses scripts that use undeclared keys, as the limiter's do; "
    "use Redis or Valkey, or start Dragonfly with --default_lua_flags=allow-undeclared-keys"
)

_UNREACHABLE = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.RedisClusterException, OSError)
_DENIED = (exceptions.AuthenticationError, exceptions.AuthorizationError)
# redis-py gives some replies a class, and leaves the code in the text of the others.
_ELSEWHERE = (exceptions.ReadOnlyError, exceptions.ClusterDownError, exceptions.AskError, exceptions.TryAgainError)
_ELSEWHERE_TEXT = re.compile(r"\b(READONLY|UNBLOCKED|\w+DOWN|ASK|MOVED|TRYAGAIN)\b|non local key")
_NOT_NOW_TEXT = re.compile(r"\b(OOM|BUSY|MISCONF|NOREPLICAS|LOADING)\b")
_CERTIFICATE_TEXT = re.compile(r"CERTIFICATE|UNKNOWN_CA")


class NoReply(Outage):
    """The command may have run, or may yet run. After any other `Outage` it surely did not."""


class UnknownScript(StoreError):
    in_doubt = False
    """Whether an earlier attempt of the call went unanswered."""


class UndeclaredKeys(StoreError):
    pass


@contextmanager
def doubting(unknown: UnknownScript) -> Iterator[None]:
    """Around the call that sends a script's source. To `NoReply`, that and the call by its digest are one."""
    try:
        yield
    except StoreError as error:
        raise (NoReply(str(error)) if unknown.in_doubt and isinstance(error, Outage) else error) from None


def misdirected(error: Exception) -> bool:
    """Whether a new connection, to wherever our keys are now, could fare better."""
    return isinstance(error, _UNREACHABLE + _ELSEWHERE) or bool(_ELSEWHERE_TEXT.search(str(error)))


def leaves_doubt(error: Exception) -> bool:
    """Whether a command that was sent, and met this error, may have had an effect all the same."""
    if isinstance(error, exceptions.ResponseError):
        return "non local key" in str(error)  # a Cluster that is moving our slot stops a script midway
    return not isinstance(error, exceptions.BusyLoadingError)


def sort_error(error: Exception, address: Address, *, in_doubt: bool = False) -> StoreError:
    """`in_doubt` says that `leaves_doubt` held for some attempt of the call."""
    text = shown = " ".join(str(error).split())
    for options in (address.options, address.sentinel_options):
        if options.get("password"):
            shown = shown.replace(str(options["password"]), "***")
    if isinstance(error, exceptions.NoScriptError):
        unknown = UnknownScript("Redis lacks the script")
        unknown.in_doubt = in_doubt
        return unknown
    # Sentinel and Cluster clients wrap the error that they met.
    if isinstance(error, _DENIED) or isinstance(error.__cause__, _DENIED) or "AuthenticationError" in text:
        return StoreError(f"Redis at {address} refused the connection's credentials: {shown}")
    if isinstance(error, _UNREACHABLE) and _CERTIFICATE_TEXT.search(text):
        return StoreError(f"TLS to Redis at {address} failed over a certificate; check the ssl_ options: {shown}")
    if "undeclared key" in text:
        return UndeclaredKeys(f"Redis at {address} cannot be the limiter: {UNDECLARED_KEYS}")
    if misdirected(error) or isinstance(error, exceptions.OutOfMemoryError) or _NOT_NOW_TEXT.search(text):
        return (NoReply if in_doubt else Outage)(f"Redis at {address} cannot be asked: {shown}")
    return StoreError(f"Redis at {address} answered with an error: {shown}")
