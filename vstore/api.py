"""The public functions whose work is done by heavy modules, which load when they are called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from vstore.errors import UsageError, unknown_name
from vstore.processes.forks import run_safely
from vstore.storage.location import PathLike

if TYPE_CHECKING:
    import xarray as xr

    from vstore.builder.report import BuildReport
    from vstore.schema.dates import Duration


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
    accumulated: "Mapping[str, Duration] | None" = None,
    forecasts: bool | None = None,
    checksum: bool | None = None,
    prune: bool | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    tag: str | None = None,
    dry_run: bool = False,
    **unknown: object,
) -> "BuildReport":
    """Create the store for the files in `source`, or bring it up to date.

    An option that is None comes from the `config` file, else from the store's last build, else
    from its default. The store remembers all but `prune`, `jobs` and `scheduler`.

    Parameters
    ----------
    source
        A folder, glob or file, local or such as "s3://bucket/radar" or "https://host/radar/";
        a Zarr store; or Kerchunk references.
    store
        The folder or URL of the store, such as "radar.icechunk".
    config
        A YAML file with any of these options, and `source` and `store`.
    include, exclude
        Globs relative to `source`, such as "2021/**". One without a slash matches at any depth.
    variables
        The variables to take, with the coordinates that they need; by default all.
    group
        The group of each file that becomes the store's root.
    time
        The variable that holds time, where vstore cannot tell. It may hold dates like 20200101.
    time_units
        Its CF units, such as "hours since 2000-01-01", where they are missing or wrong.
    time_from_name
        A `strptime` pattern, such as "%Y%m%d%H", for the time in the name of a one-step file.
    time_from_attr
        The global attribute, or "VARIABLE:ATTRIBUTE", that holds the time of a one-step file.
        With `forecasts`, this and `time_from_name` give the start of the file's run.
    on_overlap
        Where two files hold one step: refuse ("error", the default), or take the "first" or
        "last" in the order of their paths.
    misfits
        For chunks that do not fit their array: "copy" them into the store, keep them in place as
        a "segment", or decide by their size ("auto", the default).
    static
        Variables to take as fixed fields, although their file gives them one time step.
    stack
        Coordinates or global attributes along which files are joined too, such as "member".
    accumulated
        By variable, the time since which each field is a sum, where the files do not tell or
        are wrong: "run" for its run's start, "step" for the stamp before it, or a duration such
        as "24h" for the last multiple of that, from the run's start or else from midnight.
    forecasts
        Lay runs out by their start (`time`), lead (`step`) and member (`number`).
    checksum
        Download and hash the files of a bucket. Without it, their ETag identifies them.
    prune
        Drop the steps of files that are gone. Without it, such files stop the build.
    jobs
        The number of processes that scan files; by default the cores, at most 8.
    scheduler
        The address of a Dask scheduler to scan on instead.
    tag
        A name for the resulting snapshot, which `ref=` then opens.
    dry_run
        Only report what would happen.

    Returns
    -------
    BuildReport
        What the store now holds, and what changed. It prints as `vstore build` does.

    Raises
    ------
    BuildError
        If the files do not make a store; its `problems` hold every reason. A dry run returns
        them in its report instead.

    See Also
    --------
    open_dataset, Reader

    Examples
    --------
    >>> report = vstore.build("archive", "first-days.icechunk", include="*2010010[12].nc")
    >>> report.files, report.times[0].steps, report.copied_bytes
    (2, 48, 0)

    Building again scans only what is new or changed.

    >>> vstore.build("archive", "first-days.icechunk", include="*2010010[123].nc").scanned
    1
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
        "accumulated": accumulated,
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
    from vstore.builder import workers

    workers.warm_up()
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

    Parameters
    ----------
    store
        The path or URL of the store.
    ref
        A branch, tag or snapshot id. It is resolved now, once.
    source_root
        Where the source files are, if not where the store says.
    group
        The group to open; by default the root.
    **keywords
        For `xarray.open_dataset`, such as `chunks` or `decode_times`.

    Returns
    -------
    xarray.Dataset
        It reads from the source files when its values are asked for.

    See Also
    --------
    open_store : The store as plain Zarr sees it.
    Reader : Windows and samples for training.

    Examples
    --------
    >>> dataset = vstore.open_dataset("radklim.icechunk")
    >>> dataset.RR.sel(time="2010-01-02").shape
    (24, 220, 180)
    """
    import xarray as xr

    from vstore.engine import VstoreBackend
    from vstore.storage.snapshot import Snapshot

    # xarray names Dask's tasks after its arguments, which must therefore tell snapshots apart.
    ref = Snapshot.open(store, ref).address.snapshot_id
    return xr.open_dataset(
        store, engine=VstoreBackend, ref=ref, source_root=source_root, group=group, **keywords
    )
