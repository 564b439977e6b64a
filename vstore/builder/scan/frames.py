"""What a file's variables are laid out along: its time or runs, and its other axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.scan.axes import FoundAxis, as_json, axes_in_attributes, find_axes
from vstore.builder.scan.forecasts.runs import RUN_AXIS_ATTRIBUTES, find_runs
from vstore.builder.scan.time_choice import time_candidates
from vstore.builder.scan.times import FoundTime, find_times
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source
from vstore.schema.catalog import VALID_TIME, Role
from vstore.schema.records import TimeRecord, UnfitFileError
from vstore.schema.values import Attrs, Ints, lineage

_OUTDATED = {*cf.CODING_ATTRIBUTES, *cf.RANGE_ATTRIBUTES, "units", "calendar", "_Encoding"}


@dataclass(frozen=True)
class Frame:
    """Of one group. `owner` is the group whose time it follows."""

    owner: str = ""
    time: FoundTime | None = None
    dated: tuple[FileVariable, ...] = ()
    """The variables from which time, and any leads, were read."""
    axes: Sequence[FoundAxis] = ()
    replaced: set[str] = field(default_factory=set)
    """The paths of the variables that the store's own coordinates stand for."""
    assumption: str = ""

    @property
    def leads(self) -> list[FoundAxis]:
        return [axis for axis in self.axes if axis.record.kind == "lead"]

    @property
    def time_name(self) -> str:
        return self.time.name if self.time and not self.leads else "time"

    def is_taken(self, name: str) -> bool:
        """Whether one of the store's own coordinates has this name."""
        names = [axis.record.name for axis in self.axes]
        names += [self.time_name] if self.time else []
        return name in names or (name == VALID_TIME and bool(self.leads))

    def time_record(self, vacant: tuple[int, ...]) -> TimeRecord:
        time = self.time
        assert time is not None
        attrs: Attrs = RUN_AXIS_ATTRIBUTES if self.leads else {"standard_name": "time"}
        if time.variable and time.variable.path in self.replaced:
            attrs = {k: v for k, v in time.variable.attrs.items() if k not in _OUTDATED}
        ticks = Ints.pack(time.ticks)
        return TimeRecord(
            self.time_name, as_json(attrs), time.calendar, time.tick_ns, ticks, vacant
        )


def has_no_time_at_all(source: Source, roles: dict[str, Role], options: Options) -> bool:
    """Nothing in it looks like a time, so it may hold fixed fields."""
    if any(dim.lower() == "time" for v in source.variables.values() for dim in v.dims):
        return False
    unnamed = replace(options, time="")
    return not any(
        time_candidates(source, group, roles, choice)
        for group in source.groups
        for choice in (options, unnamed)
    )


def find_frames(
    source: Source,
    path: str,
    groups: Sequence[str],
    roles: dict[str, Role],
    options: Options,
    *,
    is_fixed: bool,
) -> tuple[dict[str, Frame], UnfitFileError | None]:
    """Each group's frame and, for a file without any time, the error that says so.

    A file that `is_fixed` gives only fields that `static` names, so it need not be a forecast.
    """
    runs, times, no_time = {}, {}, None
    try:
        if options.forecasts:
            try:
                runs = find_runs(source, path, groups, roles, options)
            except UnfitFileError:
                if not is_fixed:
                    raise
        times = {group: found.starts for group, found in runs.items()}
        times = times or find_times(source, path, groups, roles, options)
    except UnfitFileError as error:
        if not has_no_time_at_all(source, roles, options):
            raise
        no_time = error
    by_group: dict[str, list[FileVariable]] = {group: [] for group in source.groups}
    for variable in source.variables.values():
        by_group[variable.group].append(variable)
    frames = {}
    for group in groups:
        owner = next((above for above in lineage(group) if above in times), next(iter(times), ""))
        time, run = times.get(owner), runs.get(owner)
        dated = run.variables if run else (time.variable,) if time and time.variable else ()
        replaced = {v.path for v in dated if run or (time and v.name == time.name)}
        seen = [v for above in lineage(group) for v in by_group[above] if v.path not in replaced]
        axes = [*run.leads] if run else []
        axes += find_axes(
            source, seen, options, time.dim if time else None, [axis.dim for axis in axes]
        )
        replaced |= {variable.path for axis in axes for variable in axis.variables}
        if time and not is_fixed:
            attrs = source.groups[""] | source.groups[options.group]
            names = [name for name in options.stack if not cf.find(source.variables, group, [name])]
            axes += axes_in_attributes(attrs, names, options)
        frames[group] = Frame(owner, time, dated, axes, replaced, run.assumption if run else "")
    return frames, no_time
