"""Samples as plain data for a checkpoint, and the way back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import whole_number
from vstore.sample.schedule import MOST_ITEMS, Extent, is_count
from vstore.sample.selection import Slice, Split, Step, Take, TimeRange, slice_of
from vstore.sample.sets import choices
from vstore.sample.sets.concat import Concat, SampleSet, checked_weights, selected_by_dates
from vstore.sample.sets.join import Join
from vstore.sample.sets.spec import KEYWORDS, Spec, format_time, require_joinable
from vstore.sample.streams import offsets
from vstore.sample.streams.stream import Stream
from vstore.schema.values import Array, Ints

type Config = dict[str, Any]
type OpenStream = Callable[[Any, Mapping[str, Stream]], Stream]
"""Makes a stream of its keywords and of the streams before it."""

VERSION = 1
_CHOOSING = ("without", "tiles", "select")
_JOIN_KEYS = ("version", "streams", "first", *KEYWORDS, "lead_in", "frames_within", *_CHOOSING)
_CONCAT_KEYS = ("version", "concat", "weights", *_CHOOSING)
_CHOICE_KEYS = ("years", "months", "periods", "hours", "times", "among")
_SHORTEST_RUN = 8


def _runs(numbers: Array) -> Iterator[int | range]:
    """Evenly spaced numbers come as ranges, so that millions of them take a line."""
    steps, done = np.diff(numbers), 0
    edges = np.flatnonzero(np.diff(steps, prepend=np.nan, append=np.nan))
    is_long = np.diff(edges) >= _SHORTEST_RUN
    for first, last in zip(edges[:-1][is_long].tolist(), edges[1:][is_long].tolist(), strict=True):
        if step := int(steps[first]):
            first = max(first, done)
            yield from numbers[done:first].tolist()
            yield range(int(numbers[first]), int(numbers[last]) + step, step)
            done = last + 1
    yield from numbers[done:].tolist()


def _indices_config(packed: Ints) -> list[Any]:
    return [r if isinstance(r, int) else [r.start, r.stop, r.step] for r in _runs(packed.unpack())]


def _interval_config(interval: TimeRange, calendar: str) -> list[str | None]:
    return [None if time is None else format_time(time, calendar) for time in interval]


def _extent_config(extent: Extent) -> int | str:
    return extent.amount if extent.in_steps else offsets.describe(extent.amount)


def _step_config(step: Step, calendar: str) -> Config:
    if isinstance(step, Slice):
        return {"slice": [step.start, step.stop, step.step]}
    if isinstance(step, Take):
        return {"indices": _indices_config(step.positions)}
    if isinstance(step, Split):
        return {"split": _interval_config((step.start, step.end), calendar)}
    numbers = {"years": step.years, "months": step.months, "hours": step.hours}
    config: Config = {key: list(own) for key, own in numbers.items() if own is not None}
    if step.periods is not None:
        config["periods"] = [_interval_config(period, calendar) for period in step.periods]
    if step.times is not None:
        config["among"] = [
            format_time(run, calendar)
            if isinstance(run, int)
            else [*_interval_config((run.start, run.stop), calendar), offsets.describe(run.step)]
            for run in _runs(step.times.unpack())
        ]
    return config


def _stream_config(stream: Stream) -> Config:
    archive = stream.archive
    pinned = {"ref": archive.snapshot.address.snapshot_id, "group": archive.group or None}
    reader = {key: value for key, value in (archive.keywords | pinned).items() if value is not None}
    return reader | stream.spec.to_config()


def _config(samples: SampleSet) -> Config:
    if isinstance(samples, Concat):
        config: Config = {"concat": [_config(part) for part in samples.parts]}
        if samples.weights is not None:
            config["weights"] = list(samples.weights)
        if samples.order is not None:
            config["select"] = [{"indices": _indices_config(samples.order)}]
        return config
    spec, calendar = samples.spec, samples.axis.calendar
    start, end = _interval_config((spec.start, spec.end), calendar)
    config = {
        "streams": {name: _stream_config(stream) for name, stream in samples.streams.items()},
        # Writers of YAML and JSON may sort the streams by name.
        "first": next(iter(samples.streams)),
        "every": spec.every and _extent_config(spec.every),
        "start": start,
        "end": end,
        "crop": spec.crop and dict(spec.crop),
        "crops_per_window": spec.crops_per_window,
        "min_valid": spec.min_valid,
        "weight_by": spec.weight_by,
        "seed": spec.seed,
    }
    if spec.lead_in is not None:
        config["lead_in"] = _extent_config(spec.lead_in)
    if spec.frames_within != (None, None):
        config["frames_within"] = _interval_config(spec.frames_within, calendar)
    if spec.without:
        config["without"] = list(spec.without)
    if spec.tile_overlap is not None:
        config["tiles"] = {"overlap": spec.tile_overlap}
    if spec.selection:
        config["select"] = [_step_config(step, calendar) for step in spec.selection]
    return config


def to_config(samples: SampleSet) -> Config:
    return {"version": VERSION, **_config(samples)}


@contextmanager
def _at(key: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, IndexError) as error:
        raise UsageError(f"{key}: {error}") from None


def checked_keys(given: Any, known: Iterable[str]) -> Config:
    """A mapping with these keys only."""
    known = list(known)
    if not isinstance(given, Mapping):
        raise UsageError(
            f"Expected lines of `key: value`, with keys such as {' and '.join(known[:2])}, not "
            f"{given!r:.200}."
        )
    for key in given:
        if key not in known:
            raise UsageError(unknown_name("key", key, known))
    return dict(given)


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _joined(runs: Sequence[int | range]) -> Array:
    if sum(len(run[: MOST_ITEMS + 1]) for run in runs if isinstance(run, range)) > MOST_ITEMS:
        raise UsageError(f"These are over {MOST_ITEMS:,} samples. Choose fewer.")
    numbers = (number for run in runs for number in (run if isinstance(run, range) else [run]))
    return np.fromiter(numbers, np.int64)


def _index_run(given: Any) -> int | range:
    numbers = _listed(given)
    is_whole = all(is_count(number) and abs(number) <= 2 * MOST_ITEMS for number in numbers)
    if not is_whole or (isinstance(given, list) and (len(given) != 3 or not given[2])):
        raise UsageError(f"Expected an index or [start, stop, step], not {given!r:.200}.")
    return range(*given) if isinstance(given, list) else int(given)


def _time_run(given: Any, calendar: str) -> int | range:
    if not isinstance(given, list):
        return int(choices.parse_times(given, calendar)[0])
    if len(given) != 3 or is_count(given[2]):
        raise UsageError(f"Expected a time or [start, end, duration], not {given!r:.200}.")
    start, stop = choices.parse_times(given[:2], calendar).tolist()
    return range(start, stop, offsets.extent(given[2], "The distance").amount)


def _step(given: Any, calendar: str) -> Step:
    given = checked_keys(given, (*_CHOICE_KEYS, "split", "slice", "indices"))
    if len(given) > 1 and (given.keys() - set(_CHOICE_KEYS) or {"times", "among"} <= given.keys()):
        raise UsageError(f"Give each of {', '.join(given)} its own entry in a list.")
    if "split" in given:
        return Split(*choices.parse_interval(given["split"], calendar))
    if "indices" in given:
        return Take(Ints.pack(_joined(list(map(_index_run, _listed(given["indices"]))))))
    if "slice" in given:
        ends = _listed(given["slice"])
        if (
            len(ends) not in (2, 3)
            or ends[2:] == [0]
            or not all(e is None or is_count(e) for e in ends)
        ):
            raise UsageError(
                f"slice takes [start, stop] or [start, stop, step], not {ends!r:.200}."
            )
        return slice_of(slice(*ends))
    if "among" in given:
        times = _joined([_time_run(run, calendar) for run in _listed(given.pop("among"))])
        return choices.with_times(choices.parse_choice(calendar, **given), times)
    return choices.parse_choice(calendar, **given)


def _overlap(given: Any) -> int | None:
    with _at("tiles"):
        if isinstance(given, bool | None):
            return 0 if given else None
        return whole_number(checked_keys(given, ["overlap"]).get("overlap", 0), "overlap", 0)


def _streams(config: Config, open_stream: OpenStream) -> dict[str, Stream]:
    given = config.get("streams")
    if not isinstance(given, Mapping) or not given:
        raise UsageError("`streams` must name at least one, as in streams: {past: {store: ...}}.")
    first = config.get("first", next(iter(given)))
    if first not in list(given):
        raise UsageError(f"first: {unknown_name('stream', first, map(str, given))}")
    streams: dict[str, Stream] = {}
    for name in dict.fromkeys([first, *given]):
        with _at(f"streams.{name}"):
            streams[name] = open_stream(given[name], streams)
    require_joinable(streams)
    return streams


def _join(config: Config, open_stream: OpenStream) -> Join:
    streams = _streams(config, open_stream)
    spec = Spec().with_keywords(streams, {key: config[key] for key in KEYWORDS if key in config})
    calendar = next(iter(streams.values())).archive.axis.calendar
    if is_count(lead_in := config.get("lead_in")):
        spec = spec.changed(lead_in=Extent(whole_number(lead_in, "lead_in", 0), in_steps=True))
    elif lead_in is not None:
        spec = spec.changed(lead_in=Extent(offsets.duration(lead_in, "lead_in"), in_steps=False))
    with _at("frames_within"):
        within = choices.parse_interval(config.get("frames_within", [None, None]), calendar)
    return Join(streams, spec.changed(frames_within=within))


def parse(given: Any, open_stream: OpenStream) -> SampleSet:
    """`without` and `tiles` come before `select`, as they do in a spec."""
    is_concat = isinstance(given, Mapping) and "concat" in given
    version = given.get("version", VERSION) if isinstance(given, Mapping) else VERSION
    if version != VERSION:
        raise UsageError(
            f"It has version {version!r:.20}, and this vstore reads version {VERSION}. "
            "Upgrade vstore, or correct the number."
        )
    config = checked_keys(given, _CONCAT_KEYS if is_concat else _JOIN_KEYS)
    config = {key: value for key, value in config.items() if value is not None}
    samples: SampleSet
    if is_concat:
        parts = []
        for number, part in enumerate(_listed(given["concat"]) or [None]):
            with _at(f"concat.{number}"):
                parts.append(parse(part, open_stream))
        weights = checked_weights(config.get("weights"), len(parts))
        samples = Concat(parts, [()] * len(parts), weights).require_alike()
    else:
        samples = _join(config, open_stream)
    if names := _listed(config.get("without", [])):
        with _at("without"):
            samples = samples.without(names)
    if (overlap := _overlap(config.get("tiles"))) is not None:
        samples = samples.tiles(overlap)
    for entry in _listed(config.get("select", [])):
        with _at("select"):
            samples = selected_by_dates(
                samples,
                partial(_step, entry),
                is_strict=isinstance(entry, Mapping) and "times" in entry,
            )
    return samples
