"""`from_config`: opening the stores that a config names, and making its samples."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from vstore.errors import StoreError, UsageError, unknown_name
from vstore.sample.reader import Reader
from vstore.sample.samples import Samples
from vstore.sample.sets import config as configs
from vstore.sample.sets.concat import joins_of
from vstore.sample.streams.spec import Statistics, StreamSpec
from vstore.sample.streams.stream import Stream
from vstore.schema.timeaxis import TimeAxis
from vstore.storage.location import Location, PathLike
from vstore.storage.yaml_file import read_yaml

_DEEPEST = 32
_STREAM_KEYS = [field.name for field in fields(StreamSpec)]
_READER_KEYS = [key for key in inspect.signature(Reader).parameters if key not in _STREAM_KEYS]


def _place(store: Any) -> tuple[str, str, str]:
    """What tells stores apart, however their names are spelt."""
    location = Location.parse(store)
    path = os.path.realpath(location.path) if location.is_local else location.path
    return location.scheme, location.bucket, path


def _periods(normalize: Any) -> list[tuple[Any, Any]]:
    """Those for which a stream's `normalize` takes statistics from a store."""
    parsed = StreamSpec.parse(normalize=normalize).normalize
    choices = parsed.values() if isinstance(parsed, dict) else [parsed]
    looked_up = (one for one in choices if one and not isinstance(one, Statistics))
    return [one if isinstance(one, tuple) else (None, None) for one in looked_up]


def _holds(axis: TimeAxis, start: Any, end: Any) -> bool:
    """Whether a store has all of a period. Its stamps need not fall on the period's ends."""
    if start is None or end is None:
        return False
    return axis.span[0] <= axis.tick_of(start) and axis.tick_of(end) <= axis.span[1]


def _plain(value: Any, depth: int = 0) -> Any:
    """Dictionaries and lists in place of the containers of Hydra and its like."""
    if depth > _DEEPEST:
        raise UsageError("It holds itself, or is nested too deeply.")
    if isinstance(value, Mapping):
        return {key: _plain(own, depth + 1) for key, own in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [_plain(own, depth + 1) for own in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _Opener:
    """Streams that name the same store in the same way share a reader, and so its cache."""

    def __init__(self, folder: Path, stores: Mapping[Any, Any], ref: str | None) -> None:
        self._folder, self._ref, self._readers = folder, ref, dict[str, Reader]()
        self._stores = {_place(old): new for old, new in stores.items()}
        self._unmoved = _Opener(folder, {}, None) if stores or ref is not None else None
        self._given, self._named = stores, dict[tuple[str, str, str], str]()

    def _located(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords that name a store, with `stores` and `ref` applied."""
        keywords = {key: value for key, value in given.items() if value is not None}
        if "store" not in keywords:
            raise UsageError("It needs a `store`.")
        for key in keywords.keys() & {"store", "source_root", "cache_dir"}:
            if not isinstance(keywords[key], str | int):
                raise UsageError(f"{key} is one path or URL, not {keywords[key]!r:.200}.")
            if "://" not in (path := str(keywords[key])):
                keywords[key] = str(self._folder / os.path.expanduser(path))
        place = _place(keywords["store"])
        self._named[place] = keywords["store"]
        if place in self._stores:
            keywords |= {"store": self._stores[place], "ref": "main", "source_root": None}
        return keywords if self._ref is None else keywords | {"ref": self._ref}

    def stream(self, given: Any, earlier: Mapping[str, Stream]) -> Stream:
        keywords = configs.checked_keys(given, [*_READER_KEYS, *_STREAM_KEYS])
        own = self._located({key: keywords.pop(key) for key in _READER_KEYS if key in keywords})
        if (key := repr(sorted(own.items()))) not in self._readers:
            self._readers[key] = Reader(**own)
        reader, onto = self._readers[key], keywords.get("onto")
        archive = reader._archive  # noqa: SLF001
        if self._unmoved and (periods := _periods(keywords.get("normalize"))):
            try:
                trained = self._unmoved.stream(given, earlier)
                keywords["normalize"] = trained.spec.to_config()["normalize"]
            except StoreError as error:
                # A store that has only moved gives the same statistics; one of recent days not.
                if not all(_holds(archive.axis, *period) for period in periods):
                    raise UsageError(
                        "The statistics of training are in the store that the config names, and "
                        "the new one may lack part of their period. Give `normalize` as numbers, "
                        f"as to_config does, or put that store's new path in the config. {error}"
                    ) from None
        if isinstance(onto, Mapping) and "store" in onto:
            keywords["onto"] = self._located(onto)
        elif isinstance(onto, str):
            if onto not in earlier:
                raise UsageError(unknown_name("earlier stream for onto", onto, earlier))
            keywords["onto"] = earlier[onto]
            return reader.stream(**keywords)
        return Stream(archive, StreamSpec.parse(**keywords))

    def require_all_moved(self) -> None:
        for old in self._given:
            if _place(old) not in self._named:
                raise UsageError(unknown_name("store in `stores`", str(old), self._named.values()))


def from_config(
    config: Mapping[str, Any] | PathLike,
    stores: Mapping[Any, PathLike] | None = None,
    ref: str | None = None,
) -> Samples:
    """Make the samples that a config describes.

    Parameters
    ----------
    config
        What `Samples.to_config` gave, any other mapping such as Hydra's, or the path of a YAML
        file. It has `streams`, each with a `store` and keywords of `Reader` and `Reader.stream`,
        and keywords of `vstore.samples`. A `region` is `[start, stop]` by dimension, and `onto` may
        name an earlier stream. The paths in a file count from its folder.
    stores
        `{old: new}` reads the `main` of another store in a store's place.
    ref
        The branch, tag or snapshot to read in every store, such as `"main"` for the newest data.

    Returns
    -------
    Samples
        The statistics stay those of the stores that the config names, whichever are read.

    Examples
    --------
    >>> rain = {"store": "radklim.icechunk", "variables": "RR", "at": ["-1h", "0h"]}
    >>> samples = vstore.from_config({"streams": {"past": rain}, "crop": {"y": 64, "x": 64}})
    >>> samples[0]["past"].shape
    (2, 1, 64, 64)
    >>> len(vstore.from_config(samples.to_config(), ref="main"))
    239
    """
    if not isinstance(stores, Mapping | None):
        raise UsageError(f"stores maps each old store to its new one, not {stores!r}.")
    file = Path(config).expanduser() if isinstance(config, str | os.PathLike) else None
    try:
        opener = _Opener(file.parent if file else Path(), stores or {}, ref)
        chosen = configs.parse(_plain(read_yaml(file) if file else config), opener.stream)
        opener.require_all_moved()
        # Another store may have no statistics, and anchors only once the targets are left out.
        for join in joins_of(chosen) if not stores and ref is None else ():
            join.require_samples(may_be_empty=True)
    except (UsageError, IndexError) as error:
        raise UsageError(f"In the config{f' {file}' if file else ''}: {error}") from None
    return Samples(chosen)
