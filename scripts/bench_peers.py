"""vstore and its peers, each at its best fair settings, behind two interfaces.

A way to read takes a `Setup` and returns `read(key) -> one array per variable`, decoded and with
NaN where missing. A way to serve an epoch takes a seed last, and yields keys and batched arrays.
"""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from bench_contest import Key

import vstore
from vstore.processes.parallel import core_count

LENGTH = 12
BATCH = 4
CROP = 256
PAST = 3
AIR_REGION = {"y": slice(100, 164), "x": slice(0, 64)}
CORES = core_count()

type Read = Callable[[Key], list]


@dataclass(frozen=True)
class Setup:
    source: Path
    store: str
    names: tuple[str, ...]
    steps: int
    opening: str
    """The lines that `vstore info` prints, which open the store with Icechunk and xarray alone."""

    def beside(self, suffix: str) -> Path:
        return self.source.with_name(f"{self.source.name}.{suffix}")

    @property
    def files(self) -> list[Path]:
        return sorted(self.source.rglob("*.nc"))

    @property
    def windows(self) -> int:
        return self.steps - LENGTH + 1


def session_store(setup: Setup):
    names = {}
    exec(setup.opening, names)
    return names["session"].store


def _box(key: Key) -> tuple[slice, ...]:
    return slice(key[0], key[0] + LENGTH), *(slice(at, at + CROP) for at in key[1:])


def _from_dataset(dataset, setup: Setup) -> Read:
    variables = [dataset[name].variable for name in setup.names]
    return lambda key: [variable[_box(key)].values for variable in variables]


def windows_of(setup: Setup, cache_bytes: int, dtype: str | None = None):
    reader = vstore.Reader(setup.store, setup.names, cache_bytes=cache_bytes, dtype=dtype)
    return reader.windows(LENGTH)


def reader(setup: Setup, dtype: str | None = None) -> Read:
    windows = windows_of(setup, 0, dtype)
    return lambda key: list(windows[key[0]].values())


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
    return lambda key: [variable.values for variable in batches[key[0]].data_vars.values()]


def kerchunk(setup: Setup) -> Read:
    import xarray as xr

    options = {"fo": str(setup.beside("json")), "remote_protocol": "file"}
    backend = {"consolidated": False, "storage_options": options}
    return _from_dataset(
        xr.open_dataset("reference://", engine="zarr", backend_kwargs=backend), setup
    )


def _steps_of(files: list, name: str, at: int, concatenate: Callable) -> np.ndarray:
    parts = []
    for file in files:
        steps = len(file.dimensions["time"])
        if -LENGTH < at < steps:
            parts.append(file[name][max(at, 0) : at + LENGTH])
        at -= steps
    return parts[0] if len(parts) == 1 else concatenate(parts)


def netcdf4(setup: Setup, dtype: str = "float64") -> Read:
    """Files stay open, and masking by hand spares the masked arrays."""
    import netCDF4

    files = [netCDF4.Dataset(path) for path in setup.files]
    for file in files:
        file.set_auto_maskandscale(False)

    def one(name: str, at: int) -> np.ndarray:
        values, variable = _steps_of(files, name, at, np.concatenate), files[0][name]
        missing = values == variable.getncattr("_FillValue")
        if "scale_factor" in variable.ncattrs():
            values = values * np.array(variable.scale_factor, dtype)
            values += np.array(variable.add_offset, dtype)
        np.copyto(values, np.nan, where=missing)
        return values

    return lambda key: [one(name, key[0]) for name in setup.names]


def netcdf4_as_it_comes(setup: Setup) -> Read:
    """The library masks and unpacks, and the result is narrowed to float32."""
    import netCDF4

    files = [netCDF4.Dataset(path) for path in setup.files]

    def one(name: str, at: int) -> np.ndarray:
        return _steps_of(files, name, at, np.ma.concatenate).astype("f4").filled(np.nan)

    return lambda key: [one(name, key[0]) for name in setup.names]


def write_zarr_copy(setup: Setup, path: Path) -> None:
    """Decoded values in the files' own chunks, so that a reader has nothing to mask or scale.

    Without Blosc's shuffle, the copy is the faster to read.
    """
    import zarr

    dataset, group = vstore.open_dataset(setup.store), zarr.open_group(path, mode="w")
    for name in setup.names:
        variable = dataset[name]
        chunks = [variable.encoding["preferred_chunks"][dim] for dim in variable.dims]
        codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="noshuffle")
        array = group.create_array(
            name, shape=variable.shape, dtype=variable.dtype, chunks=chunks, compressors=codec
        )
        for at in range(0, setup.steps, 24):
            array[at : at + 24] = variable[at : at + 24].values


def zarr_copy(setup: Setup) -> Read:
    """Read by zarr itself, without xarray."""
    import zarr

    arrays = [zarr.open_array(setup.beside("zarr") / name, mode="r") for name in setup.names]
    return lambda key: [array[_box(key)] for array in arrays]


def _zarrs_arrays(setup: Setup) -> list:
    """The setting holds for the whole process, which is this contestant's own."""
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    return [zarr.open_array(setup.beside("zarr") / name, mode="r") for name in setup.names]


def zarrs_copy(setup: Setup) -> Read:
    arrays = _zarrs_arrays(setup)
    return lambda key: [array[_box(key)] for array in arrays]


def zarrs_in_place(setup: Setup) -> Read:
    """Faster, but each read overwrites the last one, which the caller so cannot keep."""
    from zarr.buffer.cpu import NDBuffer

    arrays = _zarrs_arrays(setup)

    @cache
    def outs(is_crop: bool) -> list:
        return [
            np.ones((LENGTH, *((CROP, CROP) if is_crop else a.shape[1:])), a.dtype) for a in arrays
        ]

    def read(key: Key) -> list:
        for array, out in zip(arrays, outs(len(key) > 1), strict=True):
            array.get_basic_selection(_box(key), out=NDBuffer.from_numpy_array(out))
        return outs(len(key) > 1)

    return read


def tensorstore_copy(setup: Setup) -> Read:
    import tensorstore

    paths = (setup.beside("zarr") / name for name in setup.names)
    specs = ({"driver": "zarr3", "kvstore": path.as_uri()} for path in paths)
    arrays = [tensorstore.open(spec, read=True).result() for spec in specs]
    return lambda key: [read.result() for read in [array[_box(key)].read() for array in arrays]]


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

    def read(key: Key) -> list:
        (at,) = key
        chunks = list(itertools.chain(*rows[at // sides[0] : (at + LENGTH - 1) // sides[0] + 1]))

        def inflate(lane: int) -> None:
            for index in range(lane, len(chunks), lanes):
                deflate_decode(chunks[index], out=out[index])

        list(pool.map(inflate, range(lanes)))
        return []

    return read


def shuffled(setup: Setup, cache_bytes: int, seed: int) -> Iterator:
    epoch = windows_of(setup, cache_bytes).shuffled(seed)
    for at, window in zip(epoch.indices.tolist(), epoch, strict=True):
        yield [(at,)], [values[None] for values in window.values()]


def _keyed(batches, names: tuple[str, ...]) -> Iterator:
    for batch in batches:
        yield [(at,) for at in batch["index"].tolist()], [np.asarray(batch[n]) for n in names]


def loader(setup: Setup, cache_bytes: int, seed: int, *, tensors: bool = False) -> Iterator:
    """Without a cache, the shuffle is a full one."""
    kind = vstore.torch.Loader if tensors else vstore.Loader
    mixing = "cache" if cache_bytes else "full"
    return _keyed(
        kind(windows_of(setup, cache_bytes), BATCH, seed=seed, mixing=mixing), setup.names
    )


def crop_loader(setup: Setup, cache_bytes: int, seed: int) -> Iterator:
    reader = vstore.Reader(setup.store, setup.names, cache_bytes=cache_bytes)
    samples = reader.samples(LENGTH, crop={"y": CROP, "x": CROP})
    for batch in vstore.Loader(samples, BATCH, seed=seed):
        keys = np.column_stack([batch["index"], batch["corner"]]).tolist()
        yield list(map(tuple, keys)), [batch["input"]]


def two_store_loader(radar: Setup, air: Setup, cache_bytes: int, seed: int) -> Iterator:
    """A crop of the last frames of rain, its peak over six hours ahead, and a region of the air."""
    rain, fields = (vstore.Reader(s.store, cache_bytes=cache_bytes) for s in (radar, air))
    streams = {
        "past": rain.stream("RR", at=[f"{hours}h" for hours in range(1 - PAST, 1)]),
        "ahead": rain.stream("RR", at="6h", over="6h", reduce="max"),
        "air": fields.stream(air.names, match="previous", region=AIR_REGION),
    }
    samples = vstore.samples(streams, crop={"y": CROP, "x": CROP})
    firsts = np.searchsorted(rain.times, samples.times) - (PAST - 1)
    for batch in vstore.Loader(samples, BATCH, seed=seed):
        keys = np.column_stack([firsts[batch["index"]], batch["corner"]]).tolist()
        yield list(map(tuple, keys)), [batch[name] for name in streams]


def two_store_xarray(radar: Setup, air: Setup) -> Read:
    import xarray as xr

    rain = xr.open_zarr(session_store(radar), chunks=None).RR
    fields = xr.open_zarr(session_store(air), chunks=None)[list(air.names)].isel(AIR_REGION)

    def read(key: Key) -> list:
        frames = rain.variable[(slice(key[0], key[0] + PAST + 6), *_box(key)[1:])].values
        now = fields.sel(time=rain.time.values[key[0] + PAST - 1], method="pad")
        stacked = np.stack([now[name].values for name in air.names], dtype="f4")
        return [frames[:PAST], frames[PAST:].max(axis=0), stacked]

    return read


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
        yield [(int(batch.sample_indices[0]),)], [stack[None] for stack in stacks]


class PeerWindows:
    """The usual dataset: each worker opens the store for itself."""

    def __init__(self, way: Callable[[Setup], Read], setup: Setup) -> None:
        self.way, self.setup, self.read = way, setup, None

    def __len__(self) -> int:
        return self.setup.windows

    def __getitem__(self, at: int) -> dict:
        self.read = self.read or self.way(self.setup)
        return {"index": at, **dict(zip(self.setup.names, self.read((at,)), strict=True))}


def _in_workers(dataset, setup: Setup, **options) -> Iterator:
    from torch.utils.data import DataLoader

    batches = DataLoader(
        dataset, BATCH, num_workers=2, multiprocessing_context="fork", timeout=120, **options
    )
    return _keyed(batches, setup.names)


def xarray_dataloader(setup: Setup, seed: int) -> Iterator:
    """Forking is safe, since only the workers import Icechunk."""
    import torch
    import xarray  # noqa: F401  Or each epoch's workers would load it again.

    generator = torch.Generator().manual_seed(seed)
    return _in_workers(PeerWindows(open_zarr, setup), setup, shuffle=True, generator=generator)


def vstore_dataloader(setup: Setup, cache_bytes: int, seed: int) -> Iterator:
    return _in_workers(vstore.torch.ShuffledDataset(windows_of(setup, cache_bytes), seed), setup)


def zarrs_batches(setup: Setup, seed: int) -> Iterator:
    """Read straight into one batch that is used again and again, so that no page is ever fresh."""
    from zarr.buffer.cpu import NDBuffer

    (array,) = _zarrs_arrays(setup)
    batch = np.empty((BATCH, LENGTH, *array.shape[1:]), array.dtype)
    order = np.random.default_rng(seed).permutation(setup.windows).tolist()
    for keys in itertools.batched(zip(order), BATCH):
        for key, row in zip(keys, batch, strict=False):
            array.get_basic_selection(_box(key), out=NDBuffer.from_numpy_array(row))
        yield keys, [batch]


def reader_points(setup: Setup) -> Read:
    reader = vstore.Reader(setup.store, setup.names, cache_bytes=0)
    times = reader.times

    def read(key: Key) -> list:
        (at,) = key
        points = reader.points(times[at], times[at] + np.timedelta64(LENGTH, "h"))
        return [points.coords, points.data[:, 0], points.datetimes.view("i8")]

    return read


def xarray_points(setup: Setup) -> Read:
    """Stack, tile and mask."""
    import xarray as xr

    field = xr.open_zarr(session_store(setup), chunks=None)[setup.names[0]]
    coords = np.stack([field.lat.values.ravel(), field.lon.values.ravel()], axis=1).astype("f4")

    def read(key: Key) -> list:
        (at,) = key
        window = field[at : at + LENGTH].reset_coords(drop=True)
        data = window.stack(row=("time", "y", "x"), create_index=False).values
        valid, times = np.isfinite(data), np.repeat(window.time.values, len(coords))
        return [np.tile(coords, (LENGTH, 1))[valid], data[valid], times[valid].view("i8")]

    return read
