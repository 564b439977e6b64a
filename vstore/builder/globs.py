"""Matching paths below a source against globs. A tar counts as a folder of its members."""

import os
import re
from collections.abc import Sequence
from fnmatch import translate

from vstore.builder.options import Options
from vstore.storage.location import Location


class Glob:
    """`**` spans any number of folders. What matches a folder matches all that is in it."""

    def __init__(self, pattern: str) -> None:
        self._parts = [
            None if part == "**" else (part, re.compile(translate(part)))
            for part in pattern.split("/")
            if part
        ]
        self._matches_all = not any(self._parts)

    def matches(self, path: str) -> bool:
        return self._matches_all or self._matches(path.split("/"), 0)

    def _matches(self, names: Sequence[str], at: int) -> bool:
        if at == len(self._parts):
            return True
        if self._parts[at] is None:
            return any(self._matches(names[skip:], at + 1) for skip in range(len(names)))
        return bool(names) and self._fits(names[0], at) and self._matches(names[1:], at + 1)

    def may_match_within(self, folder: str) -> bool:
        for at, name in enumerate(folder.split("/")):
            if at == len(self._parts) or self._parts[at] is None:
                return True
            if not self._fits(name, at):
                return False
        return True

    def _fits(self, name: str, at: int) -> bool:
        part = self._parts[at]
        return part is None or name == part[0] or part[1].match(name) is not None


class PathFilter:
    """`include` and `exclude`. A glob with no slash matches at any depth."""

    def __init__(self, options: Options, root: Location) -> None:
        self._include = [glob for text in options.include for glob in _globs(text, root)]
        self._exclude = [glob for text in options.exclude for glob in _globs(text, root)]

    def admits(self, path: str) -> bool:
        if self._include and not any(glob.matches(path) for glob in self._include):
            return False
        return not self._excludes(path)

    def may_admit_within(self, folder: str) -> bool:
        if self._include and not any(glob.may_match_within(folder) for glob in self._include):
            return False
        return not self._excludes(folder)

    def _excludes(self, path: str) -> bool:
        return bool(self._exclude) and any(glob.matches(path) for glob in self._exclude)


def _globs(text: str, root: Location) -> list[Glob]:
    """A backslash may part folders, as on Windows, or belong to a name."""
    globs = []
    for spelling in dict.fromkeys([text, text.replace("\\", "/")]):
        pattern = os.path.expanduser(spelling).rstrip("/")
        anchored = pattern.removeprefix(root.child("")).removeprefix("./")
        globs.append(Glob(anchored if "/" in pattern else f"**/{pattern}"))
    return globs
