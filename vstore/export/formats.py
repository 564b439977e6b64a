"""Choosing the writer for a format."""

from vstore.errors import UsageError
from vstore.export import references
from vstore.export.copy import Choice, write_copy
from vstore.export.target import staged
from vstore.storage.folder import Folder
from vstore.storage.location import Location, PathLike
from vstore.storage.snapshot import Snapshot


def export(
    store: PathLike,
    out: PathLike,
    kind: str,
    choice: Choice,
    *,
    ref: str,
    compress: bool | None,
    overwrite: bool,
    jobs: int | None,
    scheduler: str | None,
) -> None:
    snapshot = Snapshot.open(store, ref)
    if kind.startswith("kerchunk"):
        if choice != Choice() or compress is not None:
            raise UsageError(
                "References describe the whole store in its own chunks. To choose variables, a "
                "period, a region, chunks or compression, export with --format zarr or zarr2."
            )
        references.require_expressible(snapshot)
    with staged(Location.parse(out), snapshot.address, overwrite) as path:
        if kind == "kerchunk":
            references.write_json(snapshot, path)
        elif kind == "kerchunk-parquet":
            references.write_parquet(snapshot, path)
        else:
            version = 2 if kind == "zarr2" else 3
            # Many builds of netCDF-C lack the plugins that NCZarr needs for any compression.
            compress = version == 3 if compress is None else compress
            folder = Folder(str(path))
            write_copy(
                snapshot,
                folder,
                choice,
                version=version,
                compress=compress,
                jobs=jobs,
                scheduler=scheduler,
            )
