"""`vstore demo`: from a folder of NetCDF files to training windows, on made-up rain."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from vstore.api import build
from vstore.commands import plot, synthetic
from vstore.commands.demo.model import write_model
from vstore.errors import MissingExtraError, StoreError
from vstore.read.archive import Archive
from vstore.sample.reader import Reader
from vstore.stats.compute import update_stats
from vstore.storage.location import Location

_DAYS, _SHAPE = range(10), (220, 180)
_PARTS = ("archive", "radklim.icechunk", "window.png")


def run_demo(folder: Path) -> Iterator[str]:
    """Yields what it has to say, as it goes."""
    archive, store, picture = (folder / name for name in _PARTS)
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not _is_demo(archive)):
        raise StoreError(f"{folder} holds other files. Give the demo a new or empty folder.")
    yield f"1. Writing {len(_DAYS)} days of made-up rain in RADKLIM's layout to {archive}"
    try:
        synthetic.write_archive(archive, _DAYS, _SHAPE)
        write_model(folder / "reanalysis", folder / "runs", len(_DAYS), _SHAPE)
    except OSError as error:
        raise StoreError(f"Cannot write to {folder}: {error.strerror}.") from None
    yield "A coarse model of the same weather is beside it, in reanalysis/ and runs/."
    yield f"\n2. vstore build {shlex.quote(str(archive))} {shlex.quote(str(store))}"
    yield str(build(archive, store))
    update_stats(Location.parse(store), (), None, None)
    reader = Reader(store)
    windows = reader.windows("12h", "1h")
    yield f"\n3. Serving a shuffled epoch\n{windows}"
    started = time.perf_counter()
    served = sum(window["RR"].nbytes for window in windows.shuffled(seed=0))
    seconds = time.perf_counter() - started
    yield f"{served / 1e6:.0f} MB in {seconds:.2f} s, straight from the NetCDF files."
    yield f"Mean rain: {reader.stats()['RR'].mean:.3f} kg m-2 an hour."
    try:
        group = Archive.open(store)
        plot.plot_window(group, picture, "RR", "2010-01-02", "2010-01-02T13:00", 5)
        yield f"\n4. Drew a window to {picture}"
    except MissingExtraError as error:
        yield f"\n4. No picture. {error}"
    quoted = shlex.quote(str(store))
    yield (
        f"\nTry next:\n  vstore info {quoted}\n  vstore verify {quoted} --deep\n"
        f'  python -c "import vstore; print(vstore.open_dataset({str(store)!r}))"\n'
        "  vstore build YOUR_NETCDF_FOLDER your.icechunk --dry-run"
    )


def _is_demo(archive: Path) -> bool:
    names = [path.name.lstrip(".") for path in archive.rglob("*") if path.is_file()]
    return archive.is_dir() and all(name.startswith("rain_201001") for name in names)
