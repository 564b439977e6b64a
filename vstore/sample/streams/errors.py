"""Words for the messages about streams."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from vstore.errors import UsageError


@contextmanager
def naming(stream: str) -> Iterator[None]:
    """Make errors say which stream they are about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the stream {stream}: {error}") from None


@contextmanager
def deriving(name: str, formula: object) -> Iterator[None]:
    """Make errors say which formula they are about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the formula {name} = {str(formula)[:200]!r}: {error}") from None


def listed(names: Iterable[str]) -> str:
    names = list(names)
    if len(names) < 7:
        return ", ".join(names)
    return f"{', '.join(names[:4])} and {len(names) - 4} more"
