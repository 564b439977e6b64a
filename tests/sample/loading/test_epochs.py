"""The order of an epoch: how passes are counted among ranks, and what it does for the cache."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.loading import SMALL_CACHE, count_decodes, hourly_rain, served
from support.oracle import same

import vstore
from vstore.sample.epochs import shuffled_order
from vstore.sample.loading import parts
from vstore.sample.locality import Grouping

pytestmark = pytest.mark.timeout(120)

CROP = {"y": 4, "x": 4}


@pytest.fixture(scope="module")
def rain(tmp_path_factory):
    """96 frames."""
    return hourly_rain(tmp_path_factory.mktemp("rain"))


def reader_of(rain, cache_bytes=SMALL_CACHE):
    return vstore.Reader(rain.store, cache_bytes=cache_bytes, threads=2)


def ranks_of(items, batch_size=5, world_size=3, **options):
    return [
        vstore.Loader(items, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


@given(st.integers(1, 200), st.integers(1, 4), st.integers(1, 40), st.integers(1, 6))
def test_a_shuffled_order_is_a_permutation(count, crops, length, together):
    windows, grouping = np.arange(count) // crops, Grouping(length, together, by_window=crops > 1)
    assert sorted(shuffled_order(windows, grouping, np.random.default_rng(0))) == list(range(count))


@pytest.mark.parametrize("batch_size", [5, 31])
def test_a_look_at_a_batch_on_one_rank_leaves_the_shares_as_they_were(rain, batch_size):
    windows = reader_of(rain).windows(4)
    loaders = ranks_of(windows, batch_size)
    looks = [served([next(iter(loaders[1]))]) for _ in range(2)]
    assert looks[0] != looks[1]
    shares = [[windows.shuffled(0, e, r, 3).indices.tolist() for r in range(3)] for e in range(3)]
    assert [sorted(served(loader)) for loader in loaders] == [sorted(own) for own in shares[0]]
    assert [[served(loader) for loader in loaders] for _ in range(2)] == shares[1:]


def test_the_state_of_a_rank_that_once_looked_serves_the_others_in_later_epochs(rain):
    loaders, resumed = (ranks_of(reader_of(rain).windows(4)) for _ in range(2))
    next(iter(loaders[0]))
    for loader in loaders:
        list(loader)
    next(iter(loaders[0]))
    resumed[2].load_state_dict(loaders[0].state_dict())
    assert served(resumed[2]) == served(loaders[2])[5:]


def test_a_pass_after_a_broken_off_one_resumes_exactly(rain):
    first, second, resumed = (ranks_of(reader_of(rain).windows(4))[0] for _ in range(3))
    for loader in (first, second, second):
        next(iter(loader))
    resumed.load_state_dict(second.state_dict())
    assert served(resumed) == served(first)[5:]


def test_a_pass_that_goes_by_the_length_is_finished(rain):
    windows = reader_of(rain).windows(4)
    loader = ranks_of(windows)[0]
    list(itertools.islice(loader, len(loader)))
    assert served(loader) == windows.shuffled(0, 1, 0, 3).indices.tolist()


def test_looks_during_a_pass_do_not_move_the_deal(rain):
    windows = reader_of(rain).windows(4)
    loader = ranks_of(windows)[0]
    for _ in loader:
        next(iter(loader))
    assert sorted(served(loader)) == sorted(windows.shuffled(0, 1, 0, 3).indices)


@pytest.mark.parametrize("batch_size", [8, 1])
@pytest.mark.parametrize("mixing", ["cache", "full", None])
def test_the_crops_of_a_window_share_its_decodes(rain, monkeypatch, mixing, batch_size):
    reader = reader_of(rain, 0 if batch_size == 8 else SMALL_CACHE // 3)
    samples = reader.samples(2, step=2, crop=CROP, crops_per_window=4)
    options = {"mixing": mixing} if mixing else {"shuffle": False}
    decodes = count_decodes(monkeypatch)
    batches = list(vstore.Loader(samples, batch_size, prefetch=0, **options))
    assert sorted(served(batches)) == list(range(192))
    assert (served(batches) == list(range(192))) == (mixing is None)
    assert len(decodes) == 96
    assert sum(decodes.values()) <= (96 if batch_size == 8 else 120)


def test_crops_are_mixed_where_the_cache_holds_their_windows(rain):
    for cache_bytes, mixing in [(SMALL_CACHE, "cache"), (10**8, "full")]:
        samples = reader_of(rain, cache_bytes).samples(1, crop=CROP, crops_per_window=4)
        windows = samples.shuffled(mixing=mixing).indices // 4
        assert (np.diff(windows) == 0).mean() < 0.15


def test_a_cache_that_cannot_hit_keeps_what_it_had(rain, monkeypatch):
    windows = reader_of(rain, SMALL_CACHE // 3).windows(1)
    list(windows[:5])
    list(vstore.Loader(windows, 8, mixing="full"))
    decodes = count_decodes(monkeypatch)
    list(windows[:5])
    assert not decodes


@pytest.mark.parametrize("kind", ["scrambled", "joined"])
def test_selections_and_concatenations_keep_an_order_that_suits_the_cache(rain, monkeypatch, kind):
    samples = reader_of(rain).samples(3, 1)
    if kind == "scrambled":
        samples = samples[np.random.default_rng(0).permutation(len(samples))]
    else:
        samples = vstore.concat([samples[first : first + 10] for first in range(0, 93, 10)])
    decodes, counts = count_decodes(monkeypatch), []
    for mixing in ("cache", "full"):
        decodes.clear()
        assert sorted(served(vstore.Loader(samples, 4, mixing=mixing))) == list(range(93))
        counts.append(sum(decodes.values()))
    assert counts[0] < 0.75 * counts[1]


def test_unshuffled_tiles_give_a_rank_whole_anchors(rain):
    tiles = reader_of(rain).samples(1, crop={"y": 6, "x": 5})[:7].tiles()
    loaders = ranks_of(tiles, shuffle=False)
    shares = [served(loader) for loader in loaders]
    assert shares == [list(range(12)), list(range(12, 20)), list(range(20, 28))]
    assert [len(loader) for loader in loaders] == [3, 2, 2]


@pytest.mark.parametrize("part_bytes", [1, 1000, 10**9])
def test_batches_do_not_depend_on_their_parts(rain, monkeypatch, part_bytes):
    monkeypatch.setattr(parts, "_PART_BYTES", part_bytes)
    samples = reader_of(rain).samples(2, 1, crop=CROP, crops_per_window=2)
    corners = {index: samples[index]["corner"] for index in range(0, len(samples), 9)}
    for batch in vstore.Loader(samples, 37):
        for row, (index, (y, x)) in enumerate(zip(batch["index"], batch["corner"], strict=True)):
            frames = rain.values.values[index // 2 :, y : y + 4, x : x + 4]
            same(batch["input"][row, :, 0], frames[:2])
            same(corners.get(index, [y, x]), [y, x])
