"""vstore and its peers, each at its best fair settings, behind two interfaces.

A way to read takes a `Setup` and returns `read(key) -> one array per variable`, decoded and with
NaN where missing. A way to serve an epoch takes a seed last, and yields keys and batched arrays.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from bench_contest import Key

import vstore

LENGTH = 12
BATCH = 4

type Read = Callable[[Key], list]


@dataclass(frozen=True)
class Setup:
    source: Path
    store: str
    names: tuple[str, ...]
    steps: int
    opening: str
    """The lines that `vstore info` prints, which open the store with Icechunk and xarray alone."""

    @property
    def copy(self) -> Path:
        return self.source.with_suffix(".zarr")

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


def _steps(key: Key) -> slice:
    return slice(key[0], key[0] + LENGTH)


def _from_dataset(dataset, setup: Setup) -> Read:
    variables = [dataset[name].variable for name in setup.names]
    return lambda key: [variable[_steps(key)].values for variable in variables]


def windows_of(setup: Setup, cache_bytes: int):
    reader = vstore.Reader(setup.store, setup.names, cache_bytes=cache_bytes)
    return reader.windows(LENGTH)


def reader(setup: Setup) -> Read:
    windows = windows_of(setup, 0)
    return lambda key: list(windows[key[0]].values())


def open_zarr(setup: Setup) -> Read:
    import xarray as xr

    return _from_dataset(xr.open_zarr(session_store(setup), chunks=None), setup)


def _steps_of(files: list, name: str, at: int) -> np.ndarray:
    parts = []
    for file in files:
        steps = len(file.dimensions["time"])
        if -LENGTH < at < steps:
            parts.append(file[name][max(at, 0) : at + LENGTH])
        at -= steps
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def netcdf4(setup: Setup) -> Read:
    """Files stay open, and masking by hand spares the masked arrays."""
    import netCDF4

    files = [netCDF4.Dataset(path) for path in setup.files]
    for file in files:
        file.set_auto_maskandscale(False)

    def one(name: str, at: int) -> np.ndarray:
        values, variable = _steps_of(files, name, at), files[0][name]
        missing = values == variable.getncattr("_FillValue")
        if "scale_factor" in variable.ncattrs():
            values = values * variable.scale_factor
            values += variable.add_offset
        np.copyto(values, np.nan, where=missing)
        return values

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


def _zarrs_arrays(setup: Setup) -> list:
    """The setting holds for the whole process, which is this contestant's own."""
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    return [zarr.open_array(setup.copy / name, mode="r") for name in setup.names]


def zarrs_in_place(setup: Setup) -> Read:
    """Each read overwrites the last one, which is faster than returning a new array."""
    from zarr.buffer.cpu import NDBuffer

    arrays = _zarrs_arrays(setup)
    outs = [np.ones((LENGTH, *array.shape[1:]), array.dtype) for array in arrays]

    def read(key: Key) -> list:
        for array, out in zip(arrays, outs, strict=True):
            array.get_basic_selection(_steps(key), out=NDBuffer.from_numpy_array(out))
        return outs

    return read


def tensorstore_copy(setup: Setup) -> Read:
    import tensorstore

    paths = (setup.copy / name for name in setup.names)
    specs = ({"driver": "zarr3", "kvstore": path.as_uri()} for path in paths)
    arrays = [tensorstore.open(spec, read=True).result() for spec in specs]
    return lambda key: [read.result() for read in [array[_steps(key)].read() for array in arrays]]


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
            array.get_basic_selection(_steps(key), out=NDBuffer.from_numpy_array(row))
        yield keys, [batch]
