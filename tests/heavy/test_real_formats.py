"""Real GRIB and radar files, against the figures that their reference decoders gave.

The figures' keys are not the store's names, so a field is found by its values. Its times, its
level and its member must then be those of the key, and the store may hold nothing else.
"""

import json
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import xarray as xr
from support.files import SHARED
from support.oracle import plain_session
from support.processes import cli

import vstore

FORMATS = SHARED / "formats"
pytestmark = pytest.mark.skipif(not FORMATS.is_dir(), reason="../shared/formats is absent")

FIGURES = ("nan_count", "nanmin", "nanmax", "nansum", "weighted")


def archives():
    """A folder and its fields; in an assorted folder, each file is an archive of its own."""
    if not FORMATS.is_dir():
        return {}
    found = {}
    for folder, fields in json.loads((FORMATS / "EXPECTED.json").read_text()).items():
        for key, field in fields.items():
            file, _, name = key.rpartition(":")
            found.setdefault(f"{folder}/{file}".strip("/"), {})[name] = field
    return found


ARCHIVES = archives()
FORECASTS = [
    "grib1-runs",
    "grib1-era5-members",
    "grib2-assorted/ds.minrh.bin",
    "radolan-rq-forecast",
]


@dataclass
class Frame:
    name: str
    labels: dict
    valid: str
    run: str
    figures: np.ndarray
    magnitudes: np.ndarray


def figures_of(cells):
    cells = cells.ravel().astype("f8")
    missing = np.isnan(cells)
    low, high = np.nanmin(cells), np.nanmax(cells)
    cells[missing] = 0
    weights, sizes = np.resize(np.arange(1.0, 1010), cells.size), np.abs(cells)
    figures = [missing.sum(), low, high, cells.sum(), cells @ weights]
    return np.array(figures), np.array([0, abs(low), abs(high), sizes.sum(), sizes @ weights])


def seconds(time):
    return str(time.values.astype("M8[s]"))


def frames_of(store, dataset, grid_shape):
    """Each field on the grid, at each time, level and member. The Reader must give the same."""
    rank = len(grid_shape)
    for name, variable in dataset.data_vars.items():
        if list(variable.shape[-rank:]) != grid_shape or variable.ndim == rank:
            continue
        time = variable.dims[0]
        reader = vstore.Reader(store, [name], cache_bytes=0)
        for stamp in variable[time].values:
            at_time = variable.sel({time: stamp}).load()
            window = reader.read(stamp, stamp + np.timedelta64(1, "s"))
            np.testing.assert_array_equal(window[name][0], at_time, err_msg=name)
            for index in np.ndindex(at_time.shape[:-rank]):
                field = at_time[index]
                if field.isnull().all():
                    continue
                labels = {dim: field[dim].item() for dim in at_time.dims[:-rank] if dim != "step"}
                valid = field["valid_time" if "valid_time" in field.coords else time]
                figures = figures_of(field.values)
                yield Frame(name, labels, seconds(valid), seconds(field[time]), *figures)


def agrees(frame, key, field, step):
    expected = np.array([field[figure][step] for figure in FIGURES])
    # GRIB is served in single precision, which moves each cell by up to 6e-8 of its size.
    tolerance = 1e-7 * frame.magnitudes
    if frame.valid != field["times"][step] or (np.abs(frame.figures - expected) > tolerance).any():
        return False
    _, _, level, _, member = [*key.split("/"), "", "", "", ""][:5]
    wanted = {float(number) for number in level.split("-") if number}
    return all(
        f"m{label}" == member if dim == "number" else label in wanted
        for dim, label in frame.labels.items()
    )


def assert_expected(store, fields, *, by_run=False):
    with warnings.catch_warnings(action="ignore"):
        dataset = xr.open_zarr(plain_session(store).store, chunks=None)
    (grid_shape,) = {tuple(field["shape"][1:]) for field in fields.values()}
    unclaimed = list(frames_of(store, dataset, list(grid_shape)))
    for key, field in fields.items():
        names = set()
        for step in range(len(field["times"])):
            frame = next((f for f in unclaimed if agrees(f, key, field, step)), None)
            assert frame, f"{key} at {field['times'][step]} is not in the store"
            assert not by_run or frame.run == field["inits"][step]
            unclaimed = [other for other in unclaimed if other is not frame]
            names.add(frame.name)
        assert len(names) == 1, key
    assert not unclaimed
    units = {variable.attrs.get("units") for variable in dataset.coords.values()}
    assert {"degrees_north", "degrees_east"} <= units


def build(archive, store, **options):
    folder, _, file = archive.partition("/")
    report = vstore.build(FORMATS / folder, store, include=[file] if file else None, **options)
    assert report.copied_bytes == 0
    assert report.virtual_bytes > 0


@pytest.mark.parametrize("archive", ARCHIVES)
def test_by_valid_time(archive, store):
    build(archive, store)
    assert_expected(store, ARCHIVES[archive])
    cli("verify", store, "--deep")


@pytest.mark.parametrize("archive", FORECASTS)
def test_by_run(archive, store):
    build(archive, store, forecasts=True)
    assert_expected(store, ARCHIVES[archive], by_run=True)
    cli("verify", store, "--deep")
