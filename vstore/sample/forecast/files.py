"""The file of a forecast: NetCDF or Zarr that grows along `time`, and appears when it is whole."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from vstore.errors import UsageError
from vstore.storage.location import Location, PathLike
from vstore.storage.sessions import Address

if TYPE_CHECKING:
    import xarray as xr

_ZARR_MARKS = ("zarr.json", ".zgroup")


class GrowingFile(Protocol):
    def __getitem__(self, name: str) -> Any:
        """An array that takes and gives slices."""

    def resize(self, count: int) -> None:
        """Set the length of `time`."""


class _NetCDF:
    def __init__(self, file: Any) -> None:
        self._file = file

    def __getitem__(self, name: str) -> Any:
        return self._file.variables[name]

    def resize(self, count: int) -> None:
        self._file.resize_dimension("time", count)


class _Zarr:
    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name]

    def resize(self, count: int) -> None:
        for array in self._arrays.values():
            array.resize((count, *array.shape[1:]))


@contextmanager
def growing_file(
    path: Path, empty: "xr.Dataset", chunks: dict[str, tuple[int, ...]]
) -> Iterator[GrowingFile]:
    """`empty` has no time yet, and `chunks` has an entry for each variable along time."""
    if path.suffix == ".zarr":
        import zarr

        encoding: dict[str, Any] = {name: {"chunks": own} for name, own in chunks.items()}
        # Only format 2 has consolidated metadata in its standard, and every reader opens it.
        empty.to_zarr(path, encoding=encoding, zarr_format=2, consolidated=False)
        group = zarr.open_group(path, mode="r+")
        yield _Zarr({name: group[name] for name in chunks})
        zarr.consolidate_metadata(path)
    else:
        import h5netcdf

        packed = {"zlib": True, "complevel": 1, "shuffle": True}
        encoding = {
            name: {"chunksizes": own, **(packed if name in empty.data_vars else {})}
            for name, own in chunks.items()
        }
        empty.to_netcdf(path, engine="h5netcdf", encoding=encoding, unlimited_dims=["time"])
        # DataLoader workers that are forked meanwhile would keep HDF5's lock on the finished file.
        with h5netcdf.File(path, "r+", locking=False) as file:
            yield _NetCDF(file)


def checked_path(given: PathLike, overwrite: bool, origins: Sequence[Address]) -> Path:
    """Only an earlier forecast may be replaced, and no store or source file of the samples."""
    location = Location.parse(given)
    if not location.is_local:
        raise UsageError(f"{location} is not a local path. Write to a folder and upload from it.")
    path = Path(location.path)
    if path.suffix not in (".nc", ".zarr"):
        raise UsageError(f"The name of a forecast must end in .nc or .zarr, unlike {path}.")
    if any(origin.store.holds(location) or location.holds(origin.store) for origin in origins):
        raise UsageError(f"{path} overlaps a store of the samples. Choose another path.")
    if not os.path.lexists(path):
        return path
    sources = (origin.source for origin in origins if origin.source)
    if any(source.holds(location) or location.holds(source) for source in sources):
        raise UsageError(f"{path} exists among the sources of the samples. Choose another path.")
    if not overwrite:
        raise UsageError(f"{path} exists. Choose another path, or pass overwrite=True.")
    is_folder = path.is_dir() and any(path.iterdir())
    if is_folder and not any((path / mark).exists() for mark in _ZARR_MARKS):
        raise UsageError(f"{path} is a folder but no Zarr store, so it stays. Choose another path.")
    return path


@contextmanager
def staged(path: Path, overwrite: bool, origins: Sequence[Address]) -> Iterator[Path]:
    """A hidden path to write to, which is renamed to `path` if the block ends without an error."""
    folder = path.with_name(f".{path.name}.unfinished")
    folder.mkdir(parents=True, exist_ok=True)
    fresh, descriptor = folder / f"new{path.suffix}", os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UsageError(
            f"Another writer is at work on {path}. Give each rank a file of its own, such as "
            f'f"{path.stem}_{{rank}}{path.suffix}".'
        ) from None
    except OSError:
        pass  # Some cluster file systems have no locks.
    try:
        # A writer that was killed has left its work here.
        for left in folder.iterdir():
            shutil.rmtree(left) if left.is_dir() and not left.is_symlink() else left.unlink()
        yield fresh
        checked_path(path, overwrite, origins)
        if os.path.lexists(path) and (fresh.is_dir() or path.is_dir()):
            path.rename(folder / "old")
        fresh.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)
