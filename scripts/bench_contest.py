"""Timing contestants against each other.

Each has a process of its own, they take turns in rounds, and all must give the same values.
"""

import itertools
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import xxhash

SAMPLED_CELLS = 997

type Key = tuple[int, ...]
"""An item's index."""


@dataclass
class Round:
    """Times are the mean for one item."""

    seconds: float = 0
    cpu_seconds: float = 0
    waited: float = 0
    """The share of the time in which the model had no batch."""
    peak_bytes: int = 0
    digests: dict[Key, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Contestant:
    setting: str
    """Its order and its cache, in words."""
    turn: Callable[[int], Round]
    """It takes the number of the round."""
    warm_up: Callable[[], object] = int


@dataclass(frozen=True)
class Score:
    seconds: float
    waited: float


def _digest(arrays: list, stride: int) -> int:
    cells = (array.reshape(-1)[::stride] for array in arrays)
    return xxhash.xxh3_64_intdigest(b"".join(np.where(c == c, c, -7).tobytes() for c in cells))


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_seconds() -> float:
    total = 0.0
    for child in _family()[1:]:
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total + time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _peak_bytes() -> int:
    """Of the largest single process."""
    peaks = [resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024]
    for process in _family():
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024)
    return max(peaks)


@cache
def _opened(way: Callable, *arguments: object) -> Callable[[Key], list]:
    return way(*arguments)


def _open_and_read(way: Callable, arguments: tuple) -> None:
    for key in [(0,), (20,)]:
        _opened(way, *arguments)(key)


def _time_reads(way: Callable, arguments: tuple, keys: list[Key]) -> Round:
    read, result = _opened(way, *arguments), Round()
    for key in keys:
        started, cpu = time.perf_counter(), time.process_time()
        arrays = read(key)
        result.seconds += (time.perf_counter() - started) / len(keys)
        result.cpu_seconds += (time.process_time() - cpu) / len(keys)
        result.digests[key] = _digest(arrays, 1)
        del arrays
    result.peak_bytes = _peak_bytes()
    return result


def _read_at_random(way: Callable, arguments: tuple, items: int, count: int, number: int) -> Round:
    keys = [(at,) for at in np.random.default_rng(number).integers(0, items, count).tolist()]
    return _time_reads(way, arguments, keys)


def random_reads(
    setting: str, way: Callable, *arguments: object, items: int, count: int
) -> Contestant:
    """`way(*arguments)` gives a function from a key to arrays. Every cell is compared."""
    turn = partial(_read_at_random, way, arguments, items, count)
    return Contestant(setting, turn, partial(_open_and_read, way, arguments))


def _time_epoch(
    serve: Callable[[int], Iterator], limit: int | None, step_seconds: float, seed: int
) -> Round:
    result, busy = Round(), 0.0
    with closing(serve(seed)) as batches:
        next(batches)
        started, cpu = time.perf_counter(), _cpu_seconds()
        for keys, arrays in itertools.islice(batches, limit):
            arrived = time.perf_counter()
            # Only some cells: hashing all would give those that read ahead time to do so.
            for row, key in enumerate(keys):
                result.digests[key] = _digest([array[row] for array in arrays], SAMPLED_CELLS)
            if step_seconds:
                time.sleep(max(0, arrived + step_seconds - time.perf_counter()))
            busy += time.perf_counter() - arrived
        elapsed = time.perf_counter() - started
        result.cpu_seconds = (_cpu_seconds() - cpu) / len(result.digests)
        result.peak_bytes = _peak_bytes()
    result.seconds = elapsed / len(result.digests)
    result.waited = 1 - busy / elapsed
    return result


def _begin(serve: Callable[[int], Iterator]) -> None:
    with closing(serve(0)) as batches:
        next(batches)


def epoch(
    setting: str,
    serve: Callable[[int], Iterator],
    limit: int | None = None,
    step_seconds: float = 0,
) -> Contestant:
    """`serve(seed)` yields keys and batched arrays, from a cold cache; `limit` counts batches.

    The clock starts with the first batch, so opening counts for no one.
    """
    return Contestant(
        setting,
        partial(_time_epoch, serve, limit, step_seconds),
        partial(_begin, serve),
    )


def _quiet() -> None:
    warnings.simplefilter("ignore")


def _require_same_values(name: str, own: list[Round], first: list[Round]) -> None:
    found, expected = ({k: v for r in rs for k, v in r.digests.items()} for rs in (own, first))
    shared = found.keys() & expected.keys()
    if not shared or any(found[key] != expected[key] for key in shared):
        sys.exit(f"{name} does not give the values that vstore gives.")


def contest(title: str, contestants: dict[str, Contestant], rounds: int) -> dict[str, Score]:
    """Prints a table. The first contestant is the one that the others are compared with."""
    played: dict[str, list[Round]] = {name: [] for name in contestants}
    first = next(iter(played.values()))
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {n: stack.enter_context(ProcessPoolExecutor(1, spawn, _quiet)) for n in contestants}
        for warming in [pools[name].submit(c.warm_up) for name, c in contestants.items()]:
            warming.result()
        for number, (name, contestant) in itertools.product(range(rounds), contestants.items()):
            played[name].append(pools[name].submit(contestant.turn, number).result())
    print(f"\n### {title} ({rounds} {'round' if rounds == 1 else 'rounds'})\n")
    print("| | Order and cache | Median, ms | Range, ms | CPU, ms | Peak, MB | Over the first |")
    print("|---|---|--:|--:|--:|--:|--:|")
    scores = {}
    for name, own in played.items():
        _require_same_values(name, own, first)
        low, middle, high = np.percentile([one.seconds for one in own], [0, 50, 100])
        peak = max(one.peak_bytes for one in own)
        scores[name] = Score(middle, statistics.median(one.waited for one in own))
        cpu = statistics.median(one.cpu_seconds for one in own)
        print(
            f"| {name} | {contestants[name].setting} | {middle * 1e3:,.1f} "
            f"| {low * 1e3:,.1f}-{high * 1e3:,.1f} | {cpu * 1e3:,.1f} | {peak / 1e6:,.0f} "
            f"| {middle / next(iter(scores.values())).seconds:.2f} |",
            flush=True,
        )
    return scores
