"""Finding the data files under a source, and in the tars among them."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from operator import attrgetter
from threading import Event

from msgspec.structs import replace

from vstore.builder.globs import PathFilter
from vstore.builder.options import Options
from vstore.builder.sidecars import Sidecars
from vstore.builder.sources import foreign, formats, tiff
from vstore.builder.sources.containers import members, packed, tar
from vstore.builder.sources.containers.zip import crc_refusal
from vstore.builder.sources.opening import open_view
from vstore.builder.sources.view import View
from vstore.builder.sources.zarr import MARKERS
from vstore.errors import Problem, SourceError, counted, log
from vstore.processes.waiting import giving_up_on
from vstore.schema.records import FileRecord, UnfitFileError
from vstore.schema.values import Fingerprint, Member
from vstore.storage.files import ByteSource, byte_source
from vstore.storage.files.globs import Glob, Selector, Start, folders_above
from vstore.storage.location import Location

_PACKED_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2")
_DATA_SUFFIXES = (
    *formats.SUFFIXES,
    *(f"{suffix}.gz" for row in formats.FORMATS if row.may_be_gzipped for suffix in row.suffixes),
    ".tar",
)
# Copies that editors and downloads leave, GRIB's indexes, and GeoTIFF's overviews and masks.
_OTHER_SUFFIXES = (
    *("~", "#", ".swp", ".bak", ".orig", ".tmp", ".part", ".crdownload"),
    *(".idx", ".ovr", *tiff.SIDECAR_SUFFIXES),
)
_OF_IMAGES = (*formats.GEOTIFF.suffixes, *tiff.SIDECAR_SUFFIXES)
_UNFIT_FOR_URLS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|//")
_REQUESTS = 32
_JUDGED_AT_ONCE = 4096


@dataclass(frozen=True)
class Selection:
    """The folder that references are relative to, and the glob that SOURCE adds to it."""

    root: Location
    pattern: str = "**"


@dataclass(frozen=True)
class _Other:
    """A file that is passed over. `packing` says what it is, if unpacking it might give data."""

    packing: str = ""
    format: str = ""
    """Its format, if that is a well-known one."""


_OTHER = _Other()


@dataclass
class Listing[T]:
    """The files of a folder, or the members of a tar."""

    files: list[T] = field(default_factory=list)
    passed_over: int = 0
    packed: dict[str, str] = field(default_factory=dict)
    """What each packed file among those passed over is."""
    foreign: dict[str, str] = field(default_factory=dict)
    """The format of each file among those passed over that is of a well-known one."""
    problems: list[Problem] = field(default_factory=list)
    zarr_stores: list[str] = field(default_factory=list)
    """The root itself goes by a dot."""

    def pass_over(self, path: str, other: _Other) -> None:
        self.passed_over += 1
        if other.packing:
            self.packed[_escaped(path)] = other.packing
        elif other.format:
            self.foreign[_escaped(path)] = other.format


def _escaped(path: str) -> str:
    """A path with escapes for the bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def is_fit_for_urls(path: str) -> bool:
    return _UNFIT_FOR_URLS.search(f"/{path}") is None


def select(source: Location) -> Selection:
    """Tell a folder from one file and from a glob."""
    selection = _split(source)
    if not is_fit_for_urls(selection.root.path.lstrip("/")):
        raise SourceError(
            f"The name of {_escaped(selection.root.path)} has control characters or bytes that "
            "are not UTF-8, which a URL cannot hold. Rename the folder, or give a link to it."
        )
    return selection


def _split(source: Location) -> Selection:
    if source.is_local and os.path.isdir(source.path):
        return Selection(source)
    folder, name = posixpath.split(source.path)
    if name and byte_source(replace(source, path=folder)).is_file(name):
        return Selection(replace(source, path=folder), glob.escape(name))
    folder, parts = source.path, list[str]()
    while re.search(r"[*?\[]", folder) and not (source.is_local and os.path.isdir(folder)):
        folder, name = posixpath.split(folder)
        parts.insert(0, name)
    if source.is_local and not os.path.isdir(folder):
        raise SourceError(
            f"The source {_escaped(source.path)} does not exist. Give a folder, a file or a glob."
        )
    return Selection(replace(source, path=folder), "/".join(parts) or "**")


def rebased(selection: Selection, root: Location) -> Selection:
    """The same files, named from a `root` above them."""
    if root.is_local:
        below = os.path.relpath(os.path.realpath(selection.root.path), os.path.realpath(root.path))
    else:
        below = selection.root.path.removeprefix(root.path).strip("/")
        # Settings that are given now, such as a new endpoint, win over the saved ones.
        root = replace(selection.root, path=root.path)
    prefix = "" if below in ("", ".") else f"{glob.escape(below)}/"
    return Selection(root, prefix + selection.pattern)


def _name_tells(path: str, size: int) -> bool | None:
    """Whether the file is one to scan. None if only its content can tell."""
    if path.startswith(".") or "/." in path:
        return False
    if path.lower().endswith(formats.GEOTIFF.suffixes):
        return None
    if path.lower().endswith(_DATA_SUFFIXES):
        return True
    return False if size <= 0 or path.endswith(_OTHER_SUFFIXES) else None


def _judge_content(path: str, view: View, options: Options) -> _Other | None:
    if packing := packed.packing_of(view):
        return _Other(packing)
    if compression := packed.compression_of(view):
        content = packed.inflated_head(view, compression)
        if content is None:
            is_tar = path.lower().endswith(_PACKED_TAR_SUFFIXES)
            return _Other(f"a damaged {compression.adjective} tar") if is_tar else None
        view = content
    found = formats.recognise(view)
    if found is formats.GEOTIFF or (not found and path.lower().endswith(formats.GEOTIFF.suffixes)):
        reason = tiff.reason_to_pass_over(view, options)
        return _Other(format=reason) if reason else None
    if found or members.has_members(view):
        return None
    name = foreign.foreign_format(view, path)
    return _Other(format=name) if name else _OTHER


def _is_selected(path: str, paths: PathFilter) -> bool:
    """A tar is looked into even if only its members can match `include`."""
    return paths.admits(path) or (path.lower().endswith(members.SUFFIXES) and paths.enters(path))


class _Chosen(Selector):
    """The files that SOURCE's glob, `include` and `exclude` all let through.

    Zarr stores are noted and kept out of the listing, since each may hold millions of files.
    """

    def __init__(self, selection: Selection, options: Options) -> None:
        self._in_source, self._paths = Glob(selection.pattern), PathFilter(options, selection.root)
        self._files = byte_source(selection.root)
        self._zarr = set[str]()

    def admits(self, path: str) -> bool:
        if path.endswith(MARKERS) and posixpath.basename(path) in MARKERS and "/" in path:
            self._zarr.add(posixpath.dirname(path))
        return self._in_source.admits(path) and _is_selected(path, self._paths)

    def enters(self, folder: str) -> bool:
        is_hidden = posixpath.basename(folder).startswith(".")
        if is_hidden or not (self._in_source.enters(folder) and self._paths.enters(folder)):
            return False
        # Asking a server about each folder would be slow. There, the name or the listing tells.
        if folder.endswith(".zarr") if self._files.is_remote else _is_zarr(self._files, folder):
            self._zarr.add(folder)
        return folder not in self._zarr

    def starts(self, folder: str) -> list[Start] | None:
        return self._in_source.starts(folder) or self._paths.starts(folder)

    def is_in_zarr(self, path: str) -> bool:
        return bool(self._zarr) and not self._zarr.isdisjoint(folders_above(path))

    def zarr_stores(self) -> list[str]:
        return sorted(
            folder
            for folder in self._zarr
            if self._in_source.admits(f"{folder}/") and self._paths.admits(f"{folder}/")
            if not self.is_in_zarr(folder)
        )


def _is_zarr(files: ByteSource, folder: str) -> bool:
    return any(files.is_file(posixpath.join(folder, name)) for name in MARKERS)


def discover(
    selection: Selection,
    options: Options,
    store: Location,
    indexed: Container[str],
    sift: Callable[[Iterable[Fingerprint]], Iterable[Fingerprint]],
    take: Callable[[Fingerprint], object],
    sidecars: Sidecars | None = None,
) -> Listing[Fingerprint]:
    """Hand the selected files to `take`, and return all else. Those `indexed` need no look.

    There may be millions, so none are kept here. `sift` reads the whole listing, and then gives
    back the files that matter, in path order.
    """
    source = byte_source(selection.root)
    if selection.pattern in ("**", "*") and _is_zarr(source, ""):
        sift(())
        return Listing(zarr_stores=["."])
    chosen, listing, unfit = _Chosen(selection, options), Listing[Fingerprint](), []
    files = sidecars.list_files(source, chosen, store) if sidecars else source.list(chosen, store)
    for batch in batched(sift(files), _JUDGED_AT_ONCE):
        found = [file for file in batch if not chosen.is_in_zarr(file.path)]
        others = _others_among(
            (file for file in found if file.path not in indexed), source, options
        )
        for file in found:
            if file.path in others:
                listing.pass_over(file.path, others[file.path])
            elif is_fit_for_urls(file.path):
                take(file)
            else:
                unfit.append(file.path)
    for path in chosen.zarr_stores():
        (listing.zarr_stores if is_fit_for_urls(path) else unfit).append(path)
    listing.problems += map(_unusable_name, unfit)
    return listing


def _others_among(
    files: Iterable[Fingerprint], source: ByteSource, options: Options
) -> dict[str, _Other]:
    """Those that hold no data. A file is opened only where its name leaves that open."""
    others, unclear, unreachable, abandoned = {}, [], [], Event()
    for file in files:
        is_data = _name_tells(file.path, file.size)
        if is_data is None and source.is_remote and not is_fit_for_urls(file.path):
            is_data = False
            unreachable.append(file.path)
        if is_data is None:
            unclear.append(file)
        elif not is_data:
            others[file.path] = _OTHER
    if unreachable:
        log.warning(
            "Passed over %s that no URL can name, such as %s. Rename any that hold data.",
            counted(len(unreachable), "file"),
            source.root.show(unreachable[0]),
        )

    def judge(file: Fingerprint) -> _Other | None:
        try:
            with giving_up_on(abandoned), open_view(source.root, file) as view:
                return _judge_content(file.path, view, options)
        except (SourceError, OSError):
            return None  # It may be data; the scan reports why it cannot be read.

    with ThreadPoolExecutor(_REQUESTS) as pool:
        try:
            verdicts = pool.map(judge, unclear) if source.is_remote else map(judge, unclear)
            others |= {file.path: v for file, v in zip(unclear, verdicts, strict=True) if v}
        finally:
            abandoned.set()
    return others


def discover_members(
    view: View, path: str, root: Location, options: Options, *, check_crcs: bool = False
) -> Listing[Member]:
    """The selected members of the tar or zip at `path`, and of those within it."""
    view = tar.reading_ahead(view) if view.is_remote else view
    found: dict[str, tuple[tar.Entry, _Other | None]] = {}
    paths, sidecars = PathFilter(options, root), dict[str, View]()

    def walk(start: int, size: int, above: str) -> None:
        for entry in members.entries(view.part(start, size)):
            name, offset = above + entry.name, start + entry.offset
            content = view.part(offset, entry.size)
            if name.endswith(tiff.SIDECAR_SUFFIXES):
                sidecars[name] = content
            if not _is_selected(f"{path}/{name}", paths):
                continue
            is_data = _name_tells(name, entry.size)
            if entry.packing and name.lower().endswith(_OF_IMAGES) and "/." not in f"/{name}":
                other = None
            elif entry.packing and is_data is None:
                other = _Other(entry.packing)
            elif is_data is None:
                other = _judge_content(name, content, options)
            else:
                other = None if is_data else _OTHER
            is_read = other is None and not entry.packing
            if is_read and check_crcs and (damage := crc_refusal(content, entry)):
                listing.problems.append(damage.problem(f"{path}/{name}"))
            elif is_read and members.has_members(content):
                walk(offset, entry.size, f"{name}/")
            else:
                found[name] = tar.Entry(name, offset, entry.size, entry.packing), other

    listing = Listing[Member]()
    walk(0, view.size, "")
    for name, (entry, other) in found.items():
        if other is not None:
            listing.pass_over(f"{path}/{name}", other)
        elif entry.packing:
            refusal = packed.must_be_unpacked(entry.packing)
            listing.problems.append(refusal.problem(f"{path}/{name}"))
        else:
            if sidecars:
                tiff.check_sidecars(view.part(entry.offset, entry.size), name, sidecars.get)
            listing.files.append(Member(name, entry.offset, entry.size))
    return listing


def new_files(
    root: Location, pattern: str, options: Options, store: Location, records: Iterable[FileRecord]
) -> list[str]:
    """The files that the next build would scan for the first time."""
    indexed = {record.fingerprint.path for record in records}

    def holds_data(file: Fingerprint) -> bool:
        if not file.path.lower().endswith(members.SUFFIXES):
            return True
        try:
            with open_view(root, file) as view:
                return bool(discover_members(view, file.path, root, options).files)
        except (SourceError, UnfitFileError):
            return True

    def sift(files: Iterable[Fingerprint]) -> list[Fingerprint]:
        return sorted((file for file in files if file.path not in indexed), key=attrgetter("path"))

    found: list[Fingerprint] = []
    listing = discover(Selection(root, pattern), options, store, (), sift, found.append)
    files = [file.path for file in found if holds_data(file)]
    return files + [path for path in listing.zarr_stores if path not in indexed]


def _unusable_name(path: str) -> Problem:
    return Problem(
        cause="File names cannot be put in a URL",
        file=_escaped(path),
        found="a name with a double slash"
        if "//" in f"/{path}"
        else "a name with control characters or bytes that are not UTF-8",
        way_out="Rename the files, or leave them out with --exclude.",
    )


def nothing_found(selection: Selection, listing: Listing[Fingerprint]) -> list[Problem]:
    if listing.packed:
        return [
            Problem(
                cause="The source holds only packed files",
                file=path,
                found=packing,
                way_out=packed.UNPACK,
            )
            for path, packing in listing.packed.items()
        ]
    if listing.foreign:
        return [foreign.refusal(name).problem(path) for path, name in listing.foreign.items()]
    pattern = "" if selection.pattern == "**" else _escaped(selection.pattern)
    return [
        Problem(
            cause="No NetCDF files were found, and no GRIB, GeoTIFF, radar or Zarr data",
            file=selection.root.show(pattern),
            found=f"{counted(listing.passed_over, 'other file')} that the globs select",
            way_out="Check SOURCE, --include and --exclude; globs are relative to SOURCE.",
        )
    ]
