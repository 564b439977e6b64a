"""vstore and its peers, each at its best fair settings, behind one interface.

A way to read takes a `Setup` and returns `read(first step, region) -> one array per variable`,
decoded and with NaN where missing. A way to serve an epoch yields first step and arrays.
"""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import vstore
from vstore.processes.parallel import core_count

LENGTH = 12
CROP = 256
CORES = core_count()

type Read = Callable[[int, tuple], list]


@dataclass(frozen=True)
class Setup:
    source: Path
    store: str
    names: tuple[str, ...]
    steps: int

    def beside(self, suffix: str) -> Path:
        return self.source.with_name(f"{self.source.name}.{suffix}")

    @property
    def files(self) -> list[Path]:
        return sorted(self.source.rglob("*.nc"))


def session_store(setup: Setup):
    """By the lines that `vstore info` prints, so with Icechunk and xarray alone."""
    from vstore.commands.info import info

    names = {}
    exec(info(setup.store, "main", None, {}).open_without_vstore, names)
    return names["session"].store


def _from_dataset(dataset, setup: Setup) -> Read:
    variables = [dataset[name].variable for name in setup.names]
    return lambda at, region: [v[(slice(at, at + LENGTH), *region)].values for v in variables]


def reader(setup: Setup) -> Read:
    windows = vstore.Reader(setup.store, setup.names, cache_bytes=0).windows(LENGTH)
    return lambda at, _: list(windows[at].values())


def open_zarr(setup: Setup) -> Read:
    import xarray as xr

    return _from_dataset(xr.open_zarr(session_store(setup), chunks=None), setup)


def xbatcher(setup: Setup) -> Read:
    import xarray as xr
    from xbatcher import BatchGenerator

    dataset = xr.open_zarr(session_store(setup), chunks=None)[list(setup.names)].reset_coords(
        drop=True
    )
    sizes = dict(dataset.sizes) | {"time": LENGTH}
    batches = BatchGenerator(dataset, sizes, input_overlap={"time": LENGTH - 1})
    return lambda at, _: [variable.values for variable in batches[at].data_vars.values()]


def kerchunk(setup: Setup) -> Read:
    import xarray as xr

    options = {"fo": str(setup.beside("json")), "remote_protocol": "file"}
    backend = {"consolidated": False, "storage_options": options}
    return _from_dataset(
        xr.open_dataset("reference://", engine="zarr", backend_kwargs=backend), setup
    )


def netcdf4(setup: Setup) -> Read:
    """Files stay open, and masking by hand spares the masked arrays."""
    import netCDF4

    files = [netCDF4.Dataset(path) for path in setup.files]
    starts = [0, *itertools.accumulate(len(file["time"]) for file in files)]
    for file in files:
        file.set_auto_maskandscale(False)

    def one(name: str, at: int, region: tuple) -> np.ndarray:
        parts = [
            file[name][(slice(max(at - start, 0), at + LENGTH - start), *region)]
            for file, (start, stop) in zip(files, itertools.pairwise(starts), strict=True)
            if start < at + LENGTH and at < stop
        ]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        variable = files[0][name]
        missing = values == variable.getncattr("_FillValue")
        if "scale_factor" in variable.ncattrs():
            values = values * variable.scale_factor
            values += variable.add_offset
        np.copyto(values, np.nan, where=missing)
        return values

    return lambda at, region: [one(name, at, region) for name in setup.names]


def write_zarr_copy(setup: Setup, shuffle: str, path: Path) -> None:
    """Decoded values in the files' own chunks, so that a reader has nothing to mask or scale."""
    import zarr

    dataset, group = vstore.open_dataset(setup.store), zarr.open_group(path, mode="w")
    for name in setup.names:
        variable = dataset[name]
        chunks = [variable.encoding["preferred_chunks"][dim] for dim in variable.dims]
        codec = zarr.codecs.BloscCodec(cname="lz4", shuffle=shuffle)
        array = group.create_array(
            name, shape=variable.shape, dtype=variable.dtype, chunks=chunks, compressors=codec
        )
        for at in range(0, setup.steps, 24):
            array[at : at + 24] = variable[at : at + 24].values


def zarr_copy(shuffle: str, setup: Setup) -> Read:
    """Read by zarr itself, without xarray."""
    import zarr

    arrays = [zarr.open_array(setup.beside(shuffle) / name, mode="r") for name in setup.names]
    return lambda at, region: [a[(slice(at, at + LENGTH), *region)] for a in arrays]


def floor(setup: Setup) -> Read:
    """Inflating the window's chunks from memory into one reused array, on all cores. No more."""
    import h5py
    from imagecodecs import deflate_decode

    rows = []
    for path in setup.files:
        with h5py.File(path) as file:
            datasets = [file[name] for name in setup.names]
            shape, sides = datasets[0].shape, datasets[0].chunks
            grid = [range(0, size, side) for size, side in zip(shape, sides, strict=True)]
            for step in grid[0]:
                corners = [(step, *corner) for corner in itertools.product(*grid[1:])]
                rows.append([d.id.read_direct_chunk(c)[1] for d in datasets for c in corners])
            chunk_bytes = int(np.prod(sides)) * datasets[0].dtype.itemsize
    out = np.ones(((LENGTH // sides[0] + 2) * len(rows[0]), chunk_bytes), "u1")
    lanes = CORES if chunk_bytes > 1 << 16 else 1
    pool = ThreadPoolExecutor(lanes)

    def read(at: int, _: tuple) -> list:
        chunks = list(itertools.chain(*rows[at // sides[0] : (at + LENGTH - 1) // sides[0] + 1]))

        def inflate(lane: int) -> None:
            for index in range(lane, len(chunks), lanes):
                deflate_decode(chunks[index], out=out[index])

        list(pool.map(inflate, range(lanes)))
        return []

    return read


def reader_epoch(setup: Setup, seed: int) -> Iterator:
    epoch = vstore.Reader(setup.store, setup.names).windows(LENGTH).shuffled(seed)
    for at, window in zip(epoch.indices.tolist(), epoch, strict=True):
        yield (at,), list(window.values())


def _crops(setup: Setup):
    return vstore.Reader(setup.store, setup.names).samples(LENGTH, crop={"y": CROP, "x": CROP})


def crop_epoch(setup: Setup, seed: int) -> Iterator:
    epoch = _crops(setup).shuffled(seed)
    for at, sample in zip(epoch.indices.tolist(), epoch, strict=True):
        yield (at, *sample["corner"].tolist()), [sample["input"][:, 0]]


def insitubatch_epoch(setup: Setup, seed: int) -> Iterator:
    """Shifted views stacked into one array; masking is done once a chunk, in its cache."""
    import insitubatch as isb
    import zarr

    store = session_store(setup)
    geometries = isb.open_geometries(store, list(setup.names))
    arrays = {name: zarr.open_array(store, path=name, mode="r") for name in setup.names}
    views = {f"{n}{k}": geometries[n].shift(k) for n in setup.names for k in range(LENGTH)}
    manifest = isb.split_by_chunk(geometries[setup.names[0]], fractions=(1.0, 0.0, 0.0))
    is_packed = "scale_factor" in arrays[setup.names[0]].attrs

    def masked(chunk):
        chunk.data = np.where(chunk.data == arrays[chunk.read.array].fill_value, np.nan, chunk.data)
        return chunk

    def unpacked(name: str, values: np.ndarray) -> np.ndarray:
        attrs, missing = arrays[name].attrs, values == arrays[name].fill_value
        values = values * attrs["scale_factor"]
        values += attrs["add_offset"]
        np.copyto(values, np.nan, where=missing)
        return values

    transforms = [] if is_packed else [masked]
    dataset = isb.InSituDataset(
        store, manifest, views, batch_size=1, seed=seed, chunk_transforms=transforms
    )
    for batch in dataset.train:
        stacks = [batch.stack([f"{n}{k}" for k in range(LENGTH)])[0] for n in setup.names]
        if is_packed:
            stacks = [unpacked(n, stack) for n, stack in zip(setup.names, stacks, strict=True)]
        yield (int(batch.sample_indices[0]),), stacks


class XarrayWindows:
    """The usual dataset: each worker opens the store for itself."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.read = setup, None

    def __len__(self) -> int:
        return self.setup.steps - LENGTH + 1

    def __getitem__(self, at: int) -> dict:
        self.read = self.read or open_zarr(self.setup)
        return {"index": at, **dict(zip(self.setup.names, self.read(at, ()), strict=True))}


def loader_epoch(kind: str, setup: Setup, seed: int) -> Iterator:
    """Spawned workers, since Icechunk hangs in forked ones. The clock starts at the first batch."""
    from torch.utils.data import DataLoader

    from vstore.torch import ShuffledDataset

    options = {
        "batch_size": 1,
        "num_workers": 2,
        "multiprocessing_context": "spawn",
        "timeout": 120,
    }
    if kind == "vstore":
        windows = vstore.Reader(setup.store, setup.names).windows(LENGTH)
        loader = DataLoader(ShuffledDataset(windows, seed), **options)
    else:
        loader = DataLoader(XarrayWindows(setup), shuffle=True, **options)
    for batch in loader:
        yield (int(batch["index"]),), [batch[name][0].numpy() for name in setup.names]


def reader_points(setup: Setup) -> Read:
    reader = vstore.Reader(setup.store, setup.names, cache_bytes=0)
    times = reader.times

    def read(at: int, _: tuple) -> list:
        points = reader.points(times[at], times[at] + np.timedelta64(LENGTH, "h"))
        return [points.coords, points.data[:, 0], points.datetimes.view("i8")]

    return read


def xarray_points(setup: Setup) -> Read:
    """Stack, tile and mask."""
    import xarray as xr

    field = xr.open_zarr(session_store(setup), chunks=None)[setup.names[0]]
    coords = np.stack([field.lat.values.ravel(), field.lon.values.ravel()], axis=1).astype("f4")

    def read(at: int, _: tuple) -> list:
        window = field[at : at + LENGTH].reset_coords(drop=True)
        data = window.stack(row=("time", "y", "x"), create_index=False).values
        valid, times = np.isfinite(data), np.repeat(window.time.values, len(coords))
        return [np.tile(coords, (LENGTH, 1))[valid], data[valid], times[valid].view("i8")]

    return read


def build_by_hand(processes: bool, source: Path, store: Path) -> None:
    import icechunk
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import LocalStore
    from virtualizarr import open_virtual_mfdataset
    from virtualizarr.parsers import HDFParser

    class Pool(ProcessPoolExecutor):
        def __init__(self, **_: object) -> None:
            super().__init__(CORES, multiprocessing.get_context("spawn"))

    dataset = open_virtual_mfdataset(
        [path.as_uri() for path in sorted(source.rglob("*.nc"))],
        ObjectStoreRegistry({"file://": LocalStore()}),
        HDFParser(),
        combine="nested",
        concat_dim="time",
        data_vars="minimal",
        coords="minimal",
        compat="override",
        parallel=Pool if processes else False,
    )
    config, prefix = icechunk.RepositoryConfig(), f"{source.as_uri()}/"
    container = icechunk.VirtualChunkContainer(prefix, icechunk.local_filesystem_store(str(source)))
    config.set_virtual_chunk_container(container)
    icechunk.set_logs_filter("error")
    repo = icechunk.Repository.create(icechunk.local_filesystem_storage(str(store)), config)
    session = repo.writable_session("main")
    dataset.vz.to_icechunk(session.store)
    session.commit("By hand")


READS = {
    "vstore": reader,
    "xr.open_zarr": open_zarr,
    "netCDF4": netcdf4,
    "Kerchunk": kerchunk,
    "xbatcher": xbatcher,
    "Zarr copy, LZ4": partial(zarr_copy, "noshuffle"),
    "Zarr copy, LZ4 + shuffle": partial(zarr_copy, "shuffle"),
    "floor": floor,
}
