"""Stores of as many steps as RADKLIM YW, on its grid, made without writing or scanning them all.

One real file holds some hundred full-size frames, and is built as usual. Its store's index is then
stretched: each step refers to one of those frames, through a symbolic link that stands for its own
file. `vstore stats` writes the summaries, but is handed those of the frames instead of reading.
"""

from dataclasses import replace as changed
from functools import partial
from pathlib import Path
from unittest import mock

import bench_archives as archives
import netCDF4
import numpy as np
import xxhash
from msgspec.structs import replace

from vstore.builder.write.origins import OriginPages
from vstore.commands import synthetic
from vstore.schema.catalog import INDEX, Page, PageEntry
from vstore.schema.values import Fingerprint, Ints
from vstore.stats import compute, reading
from vstore.stats.summaries import Summaries
from vstore.stats.tiling import TileGrid
from vstore.storage import repository
from vstore.storage.commits import Draft, RecordArray
from vstore.storage.location import Location
from vstore.storage.snapshot import Snapshot

STEPS_A_DAY, RADARS, OUTAGES_A_DAY, STEPS_TO_A_GAP = 288, 17, 2, 1200
LAYOUTS = {"daily": STEPS_A_DAY, "one-step": 1}
"""The steps in a file."""
NAMES = ("RR", "DBZ")


def timeline(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each step's place in time and its frame; and for each frame, its rain and its failed radars.

    An outage lasts from one step to a day, and outages overlap.
    """
    rng, due = np.random.default_rng(0), count + count // STEPS_TO_A_GAP
    places = np.sort(rng.choice(due, count, replace=False))
    failed = np.zeros(count, np.int64)
    for start in rng.integers(count, size=OUTAGES_A_DAY * count // STEPS_A_DAY).tolist():
        failed[start : start + round(STEPS_A_DAY ** rng.random())] |= 1 << rng.integers(RADARS)
    # A mask of several outages is rare, and has one field of rain.
    fields = np.array([60, 12, 1]).take(np.bitwise_count(failed), mode="clip")
    rain = (failed + places % fields) % 60
    contents, frames = np.unique(failed * 60 + rain, return_inverse=True)
    return places, frames, np.stack([contents % 60, contents // 60], axis=1)


def _rain() -> tuple[np.ndarray, np.ndarray]:
    """60 fields, and the cells that no radar covers."""
    if archives.REAL_RAIN.exists():
        with np.load(archives.REAL_RAIN) as real:
            return real["hundredths_mm"] / np.float32(100), real["outside"]
    fields = np.stack([*map(synthetic.Weather(archives.FULL_SIZE).frame, range(60))])
    return fields, fields[0] == synthetic.FILL


def write_frames(path: Path, contents: np.ndarray) -> None:
    """A radar that fails takes the cells that are nearest to it. Dry cells have -32.5 dBZ."""
    rain, outside = _rain()
    sites = np.random.default_rng(0).choice(np.argwhere(~outside), RADARS)
    down, across = np.indices(outside.shape)
    nearest = np.argmin([np.hypot(down - y, across - x) for y, x in sites], axis=0)
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in zip(("time", "y", "x"), (len(contents), *outside.shape), strict=True):
            file.createVariable(dim, "f8", (file.createDimension(dim, size),))[:] = range(size)
        file["time"].units = "minutes since 2001-01-01"
        options = {"chunksizes": (1, *outside.shape), "fill_value": synthetic.FILL}
        for name in NAMES:
            file.createVariable(name, "f4", ("time", "y", "x"), "zlib", shuffle=False, **options)
        for at, (field, failed) in enumerate(contents.tolist()):
            is_missing = outside | (failed >> nearest & 1 == 1)
            decibels = 10 * np.log10(np.maximum(200 * rain[field] ** 1.6, 10**-3.25))
            for name, values in zip(NAMES, (rain[field], np.round(2 * decibels) / 2), strict=True):
                file[name][at] = np.where(is_missing, synthetic.FILL, values)


def _link_files(source: Path, days: int) -> None:
    """So that `day/step.nc` is the file of the frames, for every day and step."""
    for day in range(days):
        (source / f"{day:05}").symlink_to(".")
    for step in range(STEPS_A_DAY):
        (source / f"{step:03}.nc").symlink_to("frames.nc")


def _link(file: Fingerprint, place: int) -> Fingerprint:
    """With a digest of its own, as a real file has. That is compared only after a change."""
    path = f"{place // STEPS_A_DAY:05}/{place % STEPS_A_DAY:03}.nc"
    return replace(file, path=path, digest=xxhash.xxh3_128_hexdigest(path.encode()))


def _stretch(store: Path, places: np.ndarray, frames: np.ndarray, steps_a_file: int) -> None:
    snapshot = Snapshot.open(store)
    catalog, group = snapshot.catalog, snapshot.catalog.groups[""]
    repo = repository.open_repository(Location.parse(store))
    draft = Draft(repo, snapshot.address.snapshot_id, "build")
    index = RecordArray(draft, INDEX, catalog.slots)
    origins = OriginPages(index, {})
    origins.fit(dict.fromkeys(NAMES, len(places)))
    files = places // steps_a_file * steps_a_file
    starts, counts = np.unique(files, return_index=True, return_counts=True)[1:]
    arrays, variables = dict(catalog.arrays), dict(group.variables)
    for seed, name in enumerate(NAMES):
        entry, pages = arrays[name], []
        chunks = snapshot.locate_numbers(name, range(entry.steps))
        ranges = np.array([chunk[1:] for chunk in chunks])
        for at in range(0, len(places), entry.rows_per_page):
            own = slice(at, at + entry.rows_per_page)
            distinct, numbers = np.unique(files[own], return_inverse=True)
            table = Ints.pack(np.column_stack([numbers, ranges[frames[own]]]))
            page = Page(tuple(_link(chunks[0].file, place) for place in distinct.tolist()), table)
            pages.append(PageEntry(0, index.put(page), 0, 0))
        arrays[name] = replace(entry, steps=len(places), pages=tuple(pages))
        signatures = np.random.default_rng(seed).integers(2**63, size=len(starts))
        origins.write(name, np.column_stack([starts, counts, signatures]), range(len(places)))
        variables[name] = replace(variables[name], held=Ints.pack(np.array([[0, len(places)]])))
    first, second = group.axis.ticks.unpack()[:2]
    axis = replace(group.axis, ticks=Ints.pack(first + 5 * (second - first) * places))
    groups = {"": replace(group, axis=axis, variables=variables)}
    catalog = replace(catalog, groups=groups, arrays=arrays, origins=origins.save())
    used = [page.slot for entry in arrays.values() for page in entry.pages]
    used += [slot for slots in catalog.origins.values() for slot in slots]
    index.put_root(replace(catalog, slots=index.keep_only(used)))
    draft.publish("Stretch the index")


def _summaries(known: dict, frames: np.ndarray, _, name, tiling, steps, held) -> Summaries:
    """Amounts are moved by up to 5%, so that no page compresses better for repeating frames."""
    own = known[name][frames[steps]]
    amounts = own.by_field["amounts"]
    factors = np.random.default_rng(steps[0]).uniform(0.95, 1.05, amounts.shape).astype("f4")
    return changed(own, by_field=own.by_field | {"amounts": amounts * factors})


def write_stores(folder: Path, count: int) -> None:
    """`folder/layout` is a store for each of `LAYOUTS`. Their sources are beside `folder`."""
    places, frames, contents = timeline(count)

    def write_source(source: Path) -> None:
        source.mkdir()
        write_frames(source / "frames.nc", contents)
        _link_files(source, places[-1] // STEPS_A_DAY + 1)

    source = archives.kept(folder.with_name(f"radar-frames-{count}"), write_source)
    tiling, known = TileGrid.of(archives.FULL_SIZE), {}
    with netCDF4.Dataset(source / "frames.nc") as file:
        for name in NAMES:
            fields = (file[name][at : at + 1].filled(np.nan) for at in range(len(contents)))
            known[name] = Summaries.concatenate([Summaries.of(own, tiling) for own in fields])
    for layout, steps_a_file in LAYOUTS.items():
        archives.command("build", source / "frames.nc", folder / layout)
        _stretch(folder / layout, places, frames, steps_a_file)
        with (
            mock.patch.object(compute, "summarise_steps", partial(_summaries, known, frames)),
            mock.patch.object(reading, "_TASK_CELLS", 1 << 31),
        ):
            compute.update_stats(Location.parse(folder / layout), NAMES, 1, None)
