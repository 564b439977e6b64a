"""The options `include` and `exclude`. A tar counts as a folder of its members."""

import os

from vstore.builder.options import Options
from vstore.storage.files.globs import Glob, Selector, Start
from vstore.storage.location import Location


class PathFilter(Selector):
    """A glob with no slash matches at any depth."""

    def __init__(self, options: Options, root: Location) -> None:
        self._include = [glob for text in options.include for glob in _globs(text, root)]
        self._exclude = [glob for text in options.exclude for glob in _globs(text, root)]

    def admits(self, path: str) -> bool:
        if self._include and not any(glob.admits(path) for glob in self._include):
            return False
        return not self._excludes(path)

    def enters(self, folder: str) -> bool:
        if self._include and not any(glob.enters(folder) for glob in self._include):
            return False
        return not self._excludes(f"{folder}/")

    def starts(self, folder: str) -> list[Start] | None:
        names = set[str]()
        for glob in self._include:
            if not folder or glob.enters(folder[:-1]):
                starts = glob.starts(folder)
                if starts is None:
                    return None
                # Only the next name, which may be that of a tar.
                names.update(start.text.partition("/")[0] for start in starts)
        shortest = (name for name in names if not name.startswith(tuple(names - {name})))
        return [Start(name) for name in sorted(shortest)] if self._include else None

    def _excludes(self, path: str) -> bool:
        return bool(self._exclude) and any(glob.admits(path) for glob in self._exclude)


def _globs(text: str, root: Location) -> list[Glob]:
    """A backslash may part folders, as on Windows, or belong to a name."""
    globs = []
    for spelling in dict.fromkeys([text, text.replace("\\", "/")]):
        pattern = os.path.expanduser(spelling).rstrip("/")
        anchored = pattern.removeprefix(root.child("")).removeprefix("./")
        globs.append(Glob(anchored if "/" in pattern else f"**/{pattern}"))
    return globs
