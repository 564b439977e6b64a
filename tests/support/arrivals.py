"""Forecast archives drawn at random, whose files arrive in any order."""

import itertools
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr
from hypothesis import strategies as st

import vstore
from support.files import Var
from support.oracle import open_plain
from support.runs import LEAD, MEMBER, SINCE, START, assert_runs, field, fields, write_run
from vstore.builder.state import load_state
from vstore.storage.location import Location

NAMES = ("t", "u")


@dataclass
class Archive:
    is_grib: bool
    files: list
    """Each is a list of (variable, run, lead, member)."""
    styles: list
    """For each NetCDF file, how it stores its fields."""
    builds: set
    """After how many files the store is updated."""
    misfits: str


def subsets(values):
    return st.lists(st.sampled_from(values), min_size=1, unique=True)


@st.composite
def archives(draw, is_grib):
    names, members = draw(subsets(NAMES)), draw(subsets([0, 1, 4]))
    splits = draw(st.sets(st.integers(0, 3)))
    files = defaultdict(list)
    for run in draw(subsets([0, 6, 12])):
        for place in itertools.product(names, [run], draw(subsets([0, 1, 3, 6])), members):
            files[tuple(place[at] for at in splits)].append(place)
    files = draw(st.permutations(list(files.values())))[:8]
    if is_grib:
        files = [draw(st.permutations(file))[: draw(st.integers(1, 12))] for file in files]
    styles = st.fixed_dictionaries(
        {
            "scalars": st.booleans(),
            "order": st.sampled_from([(0, 1, 2), (0, 1, 2), (2, 0, 1)]),
            "chunk": st.sampled_from([0, 1, 1, 2]),
            "packed": st.sampled_from([False, False, False, True]),
        }
    )
    usual = draw(styles)
    styles = [draw(st.just(usual) | st.just(usual) | styles) for _ in files]
    builds = draw(st.sets(st.integers(1, len(files)), max_size=3)) | {len(files)}
    return Archive(is_grib, files, styles, builds, draw(st.sampled_from(["auto", "segment"])))


def write_grib(path, places):
    from support import grib

    grib.write(
        path,
        *(grib.message(field(*at), n, run=at[0], lead=at[1], member=at[2]) for n, *at in places),
    )
    return places


def write_netcdf(path, places, scalars, order, chunk, packed):
    """A NetCDF file holds every combination of its runs, leads and members."""
    names, *labels = (list(dict.fromkeys(own)) for own in zip(*places, strict=True))
    attrs = {
        "time": {"units": SINCE, **START},
        "step": {"units": "hours", **LEAD},
        "number": MEMBER,
    }
    parts = [
        own[0] if scalars and len(own) == 1 else (dim, own)
        for dim, own in zip(attrs, labels, strict=True)
    ]
    variables = {
        dim: Var((dim,), part[1], attrs[dim])
        if isinstance(part, tuple)
        else Var((), part, attrs[dim])
        for dim, part in zip(attrs, parts, strict=True)
    }
    dims = [parts[at][0] for at in order if isinstance(parts[at], tuple)]
    for name in names:
        variable = variables[name] = fields(dims, *parts)
        if chunk:
            sides = [min(chunk, size) for size in variable.values.shape[:-2]]
            variable.create = {"compression": "zlib", "chunksizes": (*sides, 2, 6)}
        if packed:
            variable.values = variable.values.astype("i4") - 7
            variable.attrs = {"add_offset": 7.0, "_FillValue": np.int32(-99)}
    write_run(path, variables, unlimited=None)
    return list(itertools.product(names, *labels))


def check_arrivals(archive):
    """After each update the store holds what the files do, and in the end equals a fresh one."""
    with tempfile.TemporaryDirectory() as folder:
        source, store, fresh = (Path(folder, name) for name in ("source", "store", "fresh"))
        options = {"forecasts": True, "misfits": archive.misfits}
        held, built = defaultdict(set), 0
        for count, (places, style) in enumerate(zip(archive.files, archive.styles, strict=True), 1):
            path = source / f"{count * 5 % 11}.data"
            written = (
                write_grib(path, places) if archive.is_grib else write_netcdf(path, places, **style)
            )
            for name, *place in written:
                held[name].add(tuple(place))
            if count in archive.builds:
                assert vstore.build(source, store, **options).scanned == count - built
                updated, built = assert_runs(store, held, plain=archive.misfits == "auto"), count
        vstore.build(source, fresh, **options)
        xr.testing.assert_identical(updated, vstore.open_dataset(fresh).load())
        xr.testing.assert_identical(open_plain(store), open_plain(fresh))
        # These say what is present, and what statistics are filed under.
        groups = [load_state(Location.parse(path)).catalog.groups for path in (store, fresh)]
        assert groups[0] == groups[1]
