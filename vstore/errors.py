"""Errors, grouped by what the caller can do about them, and the text of all that vstore says."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any, Self

from msgspec import Struct

_EXAMPLES_PER_CAUSE = 4
# Controls, line separators, marks that reorder text, and what stands for bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _Printable(str):
    """Text whose line breaks are vstore's own."""

    __slots__ = ()

    def __str__(self) -> str:
        return self


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    is_stray_byte = 0xDC80 <= code <= 0xDCFF
    return f"\\x{code & 0xFF:02x}" if is_stray_byte else ascii(match[0])[1:-1]


def printable(*lines: object) -> str:
    """The lines as one text, in which no name or attribute can steer a terminal or forge a line.

    Errors, log records and the command line pass through here by themselves; a repr calls it. A
    result keeps its line breaks when it is passed in again.
    """
    texts = (str(line) for line in lines)
    safe = (t if isinstance(t, _Printable) else _UNPRINTABLE.sub(_escape, t) for t in texts)
    return _Printable("\n".join(safe))


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log = logging.getLogger("vstore")
log.addFilter(_escape_record)


class VstoreError(Exception):
    """The base of every error that the user can act on.

    Its message names the file or store, the cause and the way out.

    Examples
    --------
    >>> try:
    ...     vstore.Reader("nowhere.icechunk")
    ... except vstore.VstoreError as error:
    ...     print(error)
    There is no store at ...nowhere.icechunk. Make one: vstore build SOURCE ...
    """

    def __str__(self) -> str:
        return printable(self.args[0] if len(self.args) == 1 else Exception.__str__(self))


class UsageError(VstoreError, ValueError):
    """An argument or option is wrong: change the call. It is also a `ValueError`.

    Examples
    --------
    >>> vstore.Reader("radklim.icechunk", variables=["rr"])
    Traceback (most recent call last):
    vstore.errors.UsageError: Unknown ... 'rr'. Did you mean 'RR'? ...
    """


class SourceError(VstoreError):
    """A source file is missing, changed or unreadable: restore it, or build again.

    Examples
    --------
    >>> reader = vstore.Reader("radklim.icechunk", source_root="elsewhere")
    >>> try:
    ...     reader.windows(1)[0]
    ... except vstore.SourceError as error:
    ...     print(error)
    The source file ...elsewhere/... is missing. Restore it; ...
    """


class MissingFileError(SourceError):
    """A source file does not exist."""

    @classmethod
    def of(cls, file: str) -> Self:
        return cls(
            f"The source file {file} is missing. Restore it; if the archive has moved, "
            "run `vstore relocate` or pass source_root=."
        )


class OutageError(VstoreError):
    """A bucket or web server cannot be used now, through no fault of a file: try again later.

    It is raised when the server has failed for `VSTORE_RETRY_SECONDS`, by default 120, and at once
    when there are no credentials or the server turns them down.

    Examples
    --------
    A job that skips unreadable files does not skip an outage:

    >>> issubclass(vstore.OutageError, vstore.SourceError)
    False
    """


class AccessError(OutageError):
    """A bucket or web server turns requests down, so that waiting would not help."""


class StoreError(VstoreError):
    """The store cannot be opened or written, or the snapshot that a reader holds has expired.

    Examples
    --------
    >>> vstore.Reader("radklim.icechunk", ref="paper")
    Traceback (most recent call last):
    vstore.errors.StoreError: Unknown branch, tag or snapshot 'paper'. Available: main.
    """


class UnwritableStoreError(StoreError):
    """The store can only be read."""


class MissingExtraError(VstoreError, ImportError):
    """An optional dependency is not installed. The message gives the command that installs it.

    Examples
    --------
    >>> issubclass(vstore.MissingExtraError, ImportError)
    True
    """


class Problem(Struct, frozen=True, kw_only=True):
    """One reason why one file cannot go into the store.

    Parameters
    ----------
    cause
        The kind of problem, in the same words for all files that have it.
    file
        The file's path below the source.
    variable
        The variable at fault, if it is one.
    found
        What the file has.
    expected
        What it should have, where other files or an option say so.
    way_out
        What to do about it.

    Examples
    --------
    >>> from pathlib import Path
    >>> Path("downloads").mkdir(exist_ok=True)
    >>> _ = Path("downloads/a.nc").write_text("<html>Not found</html>")
    >>> problem = vstore.build("downloads", "new.icechunk", dry_run=True).problems[0]
    >>> problem.file, "--exclude" in problem.way_out
    ('a.nc', True)
    """

    cause: str
    file: str
    variable: str | None = None
    found: str
    expected: str | None = None
    way_out: str

    def describe(self) -> str:
        """Say in one line what is wrong with the file.

        Returns
        -------
        str
            The file, the variable, and what was found and expected.

        Examples
        --------
        >>> vstore.Problem(cause="Units differ", file="a.nc", found="K", way_out="").describe()
        'a.nc   K'
        """
        variable = f"{self.variable}: " if self.variable else ""
        expected = f"; expected {self.expected}" if self.expected else ""
        return printable(f"{self.file}   {variable}{self.found}{expected}")


class BuildError(VstoreError):
    """The files do not make a store, and nothing was written.

    Parameters
    ----------
    problems
        Every reason, kept as the attribute `problems`. The message shows a few for each cause.

    Examples
    --------
    >>> from pathlib import Path
    >>> Path("downloads").mkdir(exist_ok=True)
    >>> _ = Path("downloads/a.nc").write_text("<html>Not found</html>")
    >>> try:
    ...     vstore.build("downloads", "new.icechunk")
    ... except vstore.BuildError as error:
    ...     print([problem.file for problem in error.problems])
    ['a.nc']
    """

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        return printable(describe_problems(self.problems), "Nothing was written.")


def describe_problems(problems: Iterable[Problem]) -> str:
    """A few lines for each cause, however many files share it."""
    by_cause: dict[str, list[Problem]] = defaultdict(list)
    for problem in problems:
        by_cause[problem.cause].append(problem)
    lines = []
    for cause, alike in by_cause.items():
        files = {problem.file for problem in alike if not problem.file.endswith("/")}
        lines.append(f"{cause} ({counted(len(files), 'file')}):" if files else f"{cause}:")
        shown = alike[:_EXAMPLES_PER_CAUSE]
        lines += [f"  {problem.describe()}" for problem in shown]
        if len(alike) > len(shown):
            lines.append(f"  ... and {len(alike) - len(shown):,} more; --json lists them all")
        lines.append(alike[0].way_out)
    return printable(*lines)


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
