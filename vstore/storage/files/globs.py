"""Choosing paths by globs, in a way that tells a listing where it need not look."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, product, takewhile
from typing import NamedTuple

_WILDCARD = re.compile(r"[*?\[]")
_ESCAPED = re.compile(r"\[([*?\[])\]")


class Start(NamedTuple):
    """How paths begin. With `is_whole`, it is the full path of a file or a folder."""

    text: str
    is_whole: bool = False


class Selector:
    """Which paths below a root are wanted. This one wants all."""

    def admits(self, path: str) -> bool:
        return True

    def enters(self, folder: str) -> bool:
        """Whether anything below the folder may be wanted."""
        return True

    def starts(self, folder: str) -> list[Start] | None:
        """How the wanted paths go on after `folder`, which is empty or ends in a slash.

        None if they may go on in any way, and to any depth. No start begins with another.
        """
        return None


EVERYTHING = Selector()


def folders_above(path: str) -> Iterator[str]:
    """From the top down, without the root."""
    return accumulate(path.split("/")[:-1], lambda above, name: f"{above}/{name}")


def _compile(parts: Sequence[str], *endings: str) -> re.Pattern[str]:
    """Brackets may be a class of characters, or belong to the name."""
    from fsspec.utils import glob_translate

    spellings = product(*({part, part.replace("[", "[[]")} for part in parts))
    patterns = ("/".join(spelling) + ending for spelling in spellings for ending in endings)
    return re.compile("|".join(map(glob_translate, patterns)))


class Glob(Selector):
    """`**` spans any number of folders. What matches a folder matches all that is in it."""

    def __init__(self, pattern: str) -> None:
        parts = (p if p == "**" else re.sub(r"\*+", "*", p) for p in pattern.split("/") if p)
        self._parts = list(parts)
        self._fixed = list(takewhile(lambda part: part != "**", self._parts))
        self._admits_all = set(self._parts) <= {"**"}

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return _compile(self._parts, "", "/**")

    @cached_property
    def _names(self) -> list[re.Pattern[str]]:
        return [_compile([part], "") for part in self._fixed]

    def admits(self, path: str) -> bool:
        return self._admits_all or self._whole.match(path.lstrip("/")) is not None

    def enters(self, folder: str) -> bool:
        return all(map(re.Pattern.match, self._names, folder.split("/")))

    def starts(self, folder: str) -> list[Start] | None:
        rest = self._fixed[folder.count("/") :]
        if not rest:
            return None
        pattern = "/".join(rest)
        if wildcard := _WILDCARD.search(_ESCAPED.sub("___", pattern)):
            return [Start(_ESCAPED.sub(r"\1", pattern[: wildcard.start()]))]
        return [Start(_ESCAPED.sub(r"\1", pattern), is_whole=self._fixed == self._parts)]
