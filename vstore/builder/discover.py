"""Finding the NetCDF files under a source."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import translate

from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.sources.source import MAGIC
from vstore.errors import Problem, SourceError, counted
from vstore.schema.values import Fingerprint
from vstore.storage import files
from vstore.storage.location import Location

_NETCDF_SUFFIXES = (".nc", ".nc3", ".nc4", ".netcdf")
_PACKED_SUFFIXES = (".gz", ".tgz", ".tar", ".bz2", ".xz", ".zip")
_SCRATCH_SUFFIXES = ("~", "#", ".swp", ".bak", ".orig", ".tmp", ".part", ".crdownload")


@dataclass(frozen=True)
class Selection:
    """The folder that references are relative to, and the glob that SOURCE adds to it."""

    root: Location
    pattern: str = "**"


@dataclass
class Listing:
    files: list[Fingerprint] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def packed(self) -> list[str]:
        return [path for path in self.passed_over if path.lower().endswith(_PACKED_SUFFIXES)]


def select(source: Location) -> Selection:
    """Tell a folder from one file and from a glob."""
    if source.is_local and os.path.isdir(source.path):
        return Selection(source)
    if files.is_file(source):
        folder, name = posixpath.split(source.path)
        return Selection(replace(source, path=folder), glob.escape(name))
    folder, parts = source.path, list[str]()
    while re.search(r"[*?\[]", folder) and not (source.is_local and os.path.isdir(folder)):
        folder, name = posixpath.split(folder)
        parts.insert(0, name)
    if source.is_local and not os.path.isdir(folder):
        raise SourceError(f"The source {source} does not exist. Give a folder, a file or a glob.")
    return Selection(replace(source, path=folder), "/".join(parts) or "**")


def rebased(selection: Selection, root: Location) -> Selection:
    """The same files, named from a `root` above them."""
    if not root.is_local:
        below = selection.root.path.removeprefix(root.path).strip("/")
        # Settings that are given now, such as a new endpoint, win over the saved ones.
        given = selection.root
        root = replace(
            given,
            path=root.path,
            endpoint=given.endpoint or root.endpoint,
            region=given.region or root.region,
        )
    else:
        below = os.path.relpath(os.path.realpath(selection.root.path), os.path.realpath(root.path))
    prefix = "" if below in ("", ".") else f"{glob.escape(below)}/"
    return Selection(root, prefix + selection.pattern)


def _glob_matcher(pattern: str) -> Callable[[Sequence[str]], bool]:
    """Matches the parts of a path, or of a folder above it. `**` spans any number of folders."""
    parts = [None if p == "**" else (p, re.compile(translate(p))) for p in pattern.split("/") if p]

    def matches(names: Sequence[str], at: int = 0) -> bool:
        if at == len(parts):
            return True
        part = parts[at]
        if part is None:
            return any(matches(names[skip:], at + 1) for skip in range(len(names)))
        found = bool(names) and (names[0] == part[0] or part[1].match(names[0]) is not None)
        return found and matches(names[1:], at + 1)

    return matches


def path_filter(options: Options, root: Location) -> Callable[[str], bool]:
    """Whether `include` and `exclude` let a path in. A glob with no slash matches at any depth."""

    def matcher(pattern: str) -> Callable[[Sequence[str]], bool]:
        pattern = os.path.expanduser(pattern).replace("\\", "/").rstrip("/")
        anchored = pattern.removeprefix(root.child("")).removeprefix("./")
        return _glob_matcher(anchored if "/" in pattern else f"**/{pattern}")

    include = [matcher(pattern) for pattern in options.include or ["**"]]
    exclude = [matcher(pattern) for pattern in options.exclude]

    def admits(path: str) -> bool:
        names = path.split("/")
        return any(m(names) for m in include) and not any(m(names) for m in exclude)

    return admits


def discover(
    selection: Selection, options: Options, store: Location, indexed: Collection[str]
) -> Listing:
    """The selected files in path order. Only files of no known kind are opened to tell."""
    root = selection.root
    in_source, admits = _glob_matcher(selection.pattern), path_filter(options, root)
    depth = None if "**" in selection.pattern else selection.pattern.count("/") + 1

    def enter(folder: str) -> bool:
        names = folder.split("/")
        beside_glob = depth is not None and len(names) >= depth and not in_source(names)
        is_store = store.holds(replace(root, path=root.child(folder)))
        return not (names[-1].startswith(".") or beside_glob or is_store)

    def is_netcdf(fingerprint: Fingerprint) -> bool:
        if any(name.startswith(".") for name in fingerprint.path.split("/")):
            return False
        if fingerprint.path in indexed or fingerprint.path.lower().endswith(_NETCDF_SUFFIXES):
            return True
        if fingerprint.size <= 0 or fingerprint.path.endswith(_SCRATCH_SUFFIXES):
            return False
        try:
            return files.first_bytes(root, fingerprint, 8).startswith(MAGIC)
        except SourceError:
            return True  # It may be data; the scan reports why it cannot be read.

    found = [
        fingerprint
        for fingerprint in files.list_files(root, enter)
        if in_source(fingerprint.path.split("/"))
        and admits(fingerprint.path)
        and (root.is_local or not store.holds(replace(root, path=root.child(fingerprint.path))))
    ]
    found.sort(key=lambda fingerprint: fingerprint.path)
    listing = Listing()
    with ThreadPoolExecutor(16) as pool:
        verdicts = map(is_netcdf, found) if root.is_local else pool.map(is_netcdf, found)
        for fingerprint, wanted in zip(found, verdicts, strict=True):
            printable = os.fsencode(fingerprint.path).decode(errors="backslashreplace")
            if not wanted:
                listing.passed_over.append(printable)
            elif printable != fingerprint.path or re.search(r"[\x00-\x1f\x7f]", printable):
                listing.problems.append(_unusable_name(printable))
            else:
                listing.files.append(fingerprint)
    return listing


def _unusable_name(path: str) -> Problem:
    return Problem(
        cause="File names cannot be put in a URL",
        file=path,
        found="a name with control characters or bytes that are not UTF-8",
        way_out="Rename the files, or leave them out with --exclude.",
    )


def nothing_found(selection: Selection, listing: Listing) -> Problem:
    if packed := listing.packed:
        return Problem(
            cause="The source holds only packed archives",
            file=packed[0],
            found=counted(len(packed), "packed file"),
            expected="NetCDF files",
            way_out="Unpack them first, for example with `tar -xzf` or `gunzip`.",
        )
    return Problem(
        cause="No NetCDF files were found",
        file=selection.root.show("" if selection.pattern == "**" else selection.pattern),
        found=f"{counted(len(listing.passed_over), 'other file')} that the globs select",
        way_out="Check SOURCE, --include and --exclude; globs are relative to SOURCE.",
    )
