"""Parts that need libraries of their own."""

from collections.abc import Iterator
from contextlib import contextmanager

from governor.errors import ConfigurationError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the import of such a part."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'install the `{extra}` extra, as in `pip install "celery-governor[{extra}]"`'
        raise ConfigurationError(f"{error.name} is not installed: {advice}") from None
