"""Errors, grouped by what the caller can do about them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any, Self

from msgspec import Struct

_EXAMPLES_PER_CAUSE = 4


class VstoreError(Exception):
    """Base of every error that the user can act on."""


class UsageError(VstoreError, ValueError):
    """An argument or option is wrong: change the call."""


class SourceError(VstoreError):
    """A source file is missing, changed or unreadable: restore it, or build again."""


class MissingFileError(SourceError):
    """A source file does not exist."""

    @classmethod
    def of(cls, file: str) -> Self:
        return cls(
            f"The source file {file} is missing. Restore it; if the archive has moved, "
            "run `vstore relocate` or pass source_root=."
        )


class OutageError(VstoreError):
    """A bucket cannot be used now, through no fault of a file or a store: try again later."""


class AccessError(OutageError):
    """A bucket turns requests down, so that waiting would not help."""


class StoreError(VstoreError):
    """The store cannot be opened or written."""


class MissingExtraError(VstoreError, ImportError):
    """An optional dependency is not installed."""


class Problem(Struct, frozen=True, kw_only=True):
    """One reason why one file cannot go into the store."""

    cause: str
    file: str
    variable: str | None = None
    found: str
    expected: str | None = None
    way_out: str

    def describe(self) -> str:
        variable = f"{self.variable}: " if self.variable else ""
        expected = f"; expected {self.expected}" if self.expected else ""
        return f"{self.file}   {variable}{self.found}{expected}"


class BuildError(VstoreError):
    """The files do not make a store. `problems` holds every reason."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        return describe_problems(self.problems) + "\nNothing was written."


def describe_problems(problems: Iterable[Problem]) -> str:
    """A few lines for each cause, however many files share it."""
    by_cause: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_cause[problem.cause].append(problem)
    lines = []
    for cause, alike in by_cause.items():
        lines.append(f"{cause} ({counted(len({p.file for p in alike}), 'file')}):")
        shown = alike[:_EXAMPLES_PER_CAUSE]
        lines += [f"  {problem.describe()}" for problem in shown]
        if len(alike) > len(shown):
            lines.append(f"  ... and {len(alike) - len(shown):,} more; --json lists them all")
        lines.append(alike[0].way_out)
    return "\n".join(lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def unknown_name(kind: str, name: object, available: Iterable[str]) -> str:
    """The message for a name that does not exist, with the nearest one that does."""
    names = sorted(available)
    lowered = {known.lower(): known for known in names}
    nearest = get_close_matches(str(name).lower(), lowered, n=1)
    hint = f" Did you mean {lowered[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return f"Unknown {kind} {name!r}.{hint} Available: {listed or 'none'}."


def require_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except (ImportError, RuntimeError) as error:  # ecCodes without its C library raises the latter.
        raise MissingExtraError(
            f"This needs {module}, which cannot be imported ({error}). Install vstore with its "
            f"{extra!r} extra: pip install '.[{extra}]' in its checkout."
        ) from None
