"""`vstore info`: what a store holds, its history, and how to open it without vstore."""

import json
import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from vstore.builder.report import Summary, format_bytes, summarize
from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Archive
from vstore.read.channels import labels_of
from vstore.sample.schedule import Extent
from vstore.schema.catalog import LEAD_DIM, SEGMENTS_GROUP, ArrayEntry, Catalog
from vstore.schema.codecs import field_codec_names
from vstore.schema.dates import UNIT_NAMES
from vstore.schema.dimensions import dimensions_of
from vstore.schema.values import join_path
from vstore.storage import access, repository
from vstore.storage.location import Location
from vstore.storage.repository import ask
from vstore.storage.sessions import VERSION_KEY
from vstore.storage.snapshot import Snapshot

_LISTED_COMMITS = 10
_LISTED_LABELS = 10
_MOST_COMMITS = 1000


class Commit(Struct, frozen=True):
    snapshot_id: str
    written_at: str
    message: str
    tags: list[str]


class Overhead(Struct, frozen=True):
    """The mean over all positions of a read, without a cache."""

    variable: str
    wanted_bytes: int
    decoded_bytes: int
    factor: float


class Labels(Struct, frozen=True):
    """The leads or the members of a group."""

    group: str
    dimension: str
    values: list[str]

    def describe(self) -> str:
        values = self.values
        shown = values if len(values) <= _LISTED_LABELS else [*values[:4], "...", *values[-2:]]
        group = f"/{self.group}: " if self.group else ""
        return f"{group}{len(values):,} along {self.dimension}: {', '.join(shown)}"


class Info(Summary, frozen=True, kw_only=True):
    leads: list[Labels]
    members: list[Labels]
    history: list[Commit]
    tags: dict[str, str]
    overheads: list[Overhead]
    format_version: int
    codecs: list[str]
    open_without_vstore: str

    def lines(self) -> list[str]:
        lines = super().lines()
        at = lines.index("Variables") if self.variables else len(lines)
        lines[at:at] = [
            *(f"Leads      {one.describe()}; time is the start of a run" for one in self.leads),
            *(f"Members    {one.describe()}" for one in self.members),
        ]
        for cost in self.overheads:
            lines.append(
                f"Overhead   {cost.variable}: {cost.factor:.1f}x; such a read decodes "
                f"{format_bytes(cost.decoded_bytes)} to give {format_bytes(cost.wanted_bytes)}"
            )
        if self.codecs:
            extra = ", with its 'grib' extra" if "vstore.grib" in self.codecs else ""
            lines.append(
                f"Codecs     {', '.join(self.codecs)} (store format {self.format_version}): "
                f"plain xr.open_zarr needs vstore installed{extra}"
            )
        how = "with xarray, where vstore is installed" if self.codecs else "without vstore"
        code = self.open_without_vstore.split("\n")
        return [*lines, *self._history_lines(), "", f"Open it {how}:", "", *code]

    def _history_lines(self) -> list[str]:
        listed = self.history[:_LISTED_COMMITS]
        lines = ["History"] if listed else []
        for commit in listed:
            tags = f" [{', '.join(commit.tags)}]" if commit.tags else ""
            lines.append(f"  {commit.snapshot_id}  {commit.written_at}  {commit.message}{tags}")
        if len(self.history) > len(listed):
            lines.append("  ... --json lists more")
        if others := self.tags.keys() - {tag for commit in listed for tag in commit.tags}:
            lines.append(f"Other tags {', '.join(sorted(others))}")
        return lines


def _history(store: Location, snapshot_id: str) -> tuple[list[Commit], dict[str, str]]:
    """The commits up to a snapshot, and all tags: one may name a snapshot whose heirs expired."""
    with repository.translate_errors(store):
        repo = repository.open_repository(store)
        tags = {tag: ask(repo.lookup_tag_async, tag) for tag in sorted(ask(repo.list_tags_async))}
        commits = [
            Commit(
                snapshot.id,
                f"{snapshot.written_at:%Y-%m-%dT%H:%M:%SZ}",
                snapshot.message,
                [tag for tag, target in tags.items() if target == snapshot.id],
            )
            for snapshot in repository.ancestry(repo, snapshot_id)[:_MOST_COMMITS]
            if snapshot.parent_id and repository.UNFINISHED not in snapshot.metadata
        ]
    return commits, tags


def _leads(catalog: Catalog) -> list[Labels]:
    return [
        Labels(path, LEAD_DIM, _in_one_unit(group.leads))
        for path, group in catalog.groups.items()
        if group.leads
    ]


def _in_one_unit(durations: Sequence[int]) -> list[str]:
    """18h, 24h, 30h, as forecasters count, and not 18h, 1d, 30h."""
    units = ("h", "min", "s", "ns")
    unit = next(unit for unit in units if not math.gcd(*durations) % UNIT_NAMES[unit])
    return [f"{duration // UNIT_NAMES[unit]}{unit}" for duration in durations]


def _members(snapshot: Snapshot) -> list[Labels]:
    """So small a coordinate is in the store itself, so no source file is read."""
    catalog, found = snapshot.catalog, {}
    for path, group in catalog.groups.items():
        for name, variable in group.variables.items():
            dim = None if variable.is_side else dimensions_of(catalog, path, variable).member
            if dim and (path, dim) not in found:
                reader = Archive(snapshot, path, threads=1, cache_bytes=0)
                found[path, dim] = Labels(path, dim, list(labels_of(reader, name, dim)))
    return list(found.values())


def _call(function: str, keywords: dict[str, object]) -> str:
    return f"icechunk.{function}({', '.join(f'{k}={v!r}' for k, v in keywords.items())})"


def _plain_lines(snapshot: Snapshot, ref: str) -> str:
    store, source, catalog = snapshot.address.store, snapshot.address.source, snapshot.catalog
    timed = next(path for path, group in catalog.groups.items() if group.axis)
    group = f", group={timed!r}" if timed else ""
    if source is None:
        return f"import xarray as xr\nds = xr.open_zarr({store.path!r}{group}, consolidated=False)"
    function, keywords = access.storage_call(store)
    at = "'main'" if ref == "main" else f"snapshot_id={snapshot.address.snapshot_id!r}"
    lines = [
        "import icechunk, xarray as xr",
        f"storage = {_call(function, keywords | access.credential_keywords(store))}",
        f"access = {access.access_code(source)}",
        "repo = icechunk.Repository.open(storage, authorize_virtual_chunk_access=access)",
        f"session = repo.readonly_session({at})",
        f"ds = xr.open_zarr(session.store{group})",
    ]
    segments = (s.path for _, v in catalog.variables() for s in v.segments)
    if first := next((path for path in segments if SEGMENTS_GROUP in path.split("/")), None):
        lines.append(f"# Variables in segments are in groups such as {first.rpartition('/')[0]!r}.")
    return "\n".join(lines)


def _mean_decoded(size: int, chunk: int, wanted: int) -> float:
    starts = np.arange(size - wanted + 1)
    return float(((starts + wanted - 1) // chunk - starts // chunk + 1).mean()) * chunk


def _overhead(name: str, entry: ArrayEntry, steps: int, crop: dict[str, int]) -> Overhead:
    layout, itemsize = entry.layout, np.dtype(entry.layout.dtype).itemsize
    sizes = (max(entry.steps, steps), *entry.shape)
    wanted = (steps, *(crop.get(dim, n) for dim, n in zip(layout.dims, entry.shape, strict=True)))
    if any(asked > size for asked, size in zip(wanted, sizes, strict=True)):
        grid = ", ".join(f"{dim}={n}" for dim, n in zip(layout.dims, entry.shape, strict=True))
        raise UsageError(f"The crop is larger than the grid of {name}, which has {grid}.")
    decoded = math.prod(map(_mean_decoded, sizes, (layout.time_chunk, *layout.chunks), wanted))
    given = math.prod(wanted)
    return Overhead(name, given * itemsize, round(decoded * itemsize), decoded / given)


def _overheads(snapshot: Snapshot, window: int | str, crop: dict[str, int]) -> list[Overhead]:
    catalog = snapshot.catalog
    dims = {dim for _, variable in catalog.variables() for dim in variable.dims}
    if unknown := crop.keys() - dims:
        raise UsageError(unknown_name("dimension", min(unknown), dims))
    costs = []
    for path, group in catalog.groups.items():
        for name, variable in group.variables.items():
            if not variable.is_side:
                axis = snapshot.axis(path)
                length = Extent.parse(window, "--window", axis)
                steps = (
                    length.amount if length.in_steps else -(-length.amount // max(axis.cadence, 1))
                )
                entry = catalog.entries(variable)[0]
                costs.append(_overhead(join_path(path, name), entry, min(steps, len(axis)), crop))
    return costs


def _format_version(snapshot: Snapshot) -> int:
    (document,) = snapshot.get([VERSION_KEY])
    return int(json.loads(document or b"")["attributes"]["format_version"])


def info(store: str, ref: str, window: int | str | None, crop: dict[str, int]) -> Info:
    snapshot = Snapshot.open(store, ref)
    address = snapshot.address
    asked = window is not None or crop
    history, tags = _history(address.store, address.snapshot_id) if address.source else ([], {})
    layouts = [entry.layout for entry in snapshot.catalog.arrays.values()]
    return Info(
        **summarize(snapshot.catalog, address.store, address.source, address.snapshot_id),
        leads=_leads(snapshot.catalog),
        members=_members(snapshot),
        history=history,
        tags=tags,
        format_version=_format_version(snapshot),
        codecs=field_codec_names(layouts),
        overheads=_overheads(snapshot, 1 if window is None else window, crop) if asked else [],
        open_without_vstore=_plain_lines(snapshot, ref),
    )
