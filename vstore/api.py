"""The public functions whose work is done by heavy modules, which load when they are called."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from vstore.errors import UsageError, unknown_name
from vstore.processes.forks import run_safely
from vstore.storage.location import PathLike

if TYPE_CHECKING:
    import xarray as xr

    from vstore.builder.report import BuildReport


def build(
    source: PathLike | None = None,
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    variables: str | Sequence[str] | None = None,
    group: str | None = None,
    time: str | None = None,
    time_units: str | None = None,
    time_from_name: str | None = None,
    time_from_attr: str | None = None,
    on_overlap: Literal["error", "first", "last"] | None = None,
    misfits: Literal["auto", "copy", "segment"] | None = None,
    static: str | Sequence[str] | None = None,
    stack: str | Sequence[str] | None = None,
    forecasts: bool | None = None,
    checksum: bool | None = None,
    prune: bool | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    tag: str | None = None,
    dry_run: bool = False,
    **unknown: object,
) -> "BuildReport":
    """Create the store for the NetCDF files in `source`, or bring it up to date.

    An option that is None comes from the `config` file, else from the store's last build, else
    from its default. docs/reference.md describes them.

    Raises
    ------
    VstoreError
        If the files do not make a store; its `problems` then hold every reason. A dry run
        returns them in its report instead.
    """
    options = {
        "include": include,
        "exclude": exclude,
        "variables": variables,
        "group": group,
        "time": time,
        "time_units": time_units,
        "time_from_name": time_from_name,
        "time_from_attr": time_from_attr,
        "on_overlap": on_overlap,
        "misfits": misfits,
        "static": static,
        "stack": stack,
        "forecasts": forecasts,
        "checksum": checksum,
        "prune": prune,
        "jobs": jobs,
        "scheduler": scheduler,
    }
    if unknown:
        known = [*options, "config", "tag", "dry_run"]
        raise UsageError(unknown_name("option", min(unknown), known))
    return run_safely(_build, source, store, config, dry_run, tag, options)


def _build(*arguments: Any) -> "BuildReport":
    from vstore.builder import pipeline

    return pipeline.build(*arguments)


def open_dataset(
    store: PathLike,
    ref: str = "main",
    source_root: PathLike | None = None,
    *,
    group: str | None = None,
    **keywords: Any,
) -> "xr.Dataset":
    """One group of a store as a lazy dataset, with any segments joined along time.

    Further keywords, such as `chunks` or `decode_times`, go to `xarray.open_dataset`.
    """
    import xarray as xr

    from vstore.engine import VstoreBackend
    from vstore.storage.snapshot import Snapshot

    # xarray names Dask's tasks after its arguments, which must therefore tell snapshots apart.
    ref = Snapshot.open(store, ref).address.snapshot_id
    return xr.open_dataset(
        store, engine=VstoreBackend, ref=ref, source_root=source_root, group=group, **keywords
    )
