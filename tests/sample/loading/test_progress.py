"""Saving a Loader's state, and resuming from it."""

import json

import pytest
from support.files import rain_file
from support.loading import SMALL_CACHE, hourly_rain, served
from support.oracle import same

import vstore


@pytest.fixture(scope="module")
def rain(tmp_path_factory):
    return hourly_rain(tmp_path_factory.mktemp("rain"), days=3)


def samples_of(rain, cache_bytes=SMALL_CACHE, **options):
    reader = vstore.Reader(rain.store, cache_bytes=cache_bytes)
    return reader.samples(3, 1, **{"crop": {"y": 4, "x": 4}} | options)


def state_after(loader, batches):
    for _ in zip(range(batches), loader, strict=False):
        state = json.loads(json.dumps(loader.state_dict()))
    return state


def drawn(loader):
    pairs = (zip(batch["index"], batch["corner"], strict=True) for batch in loader)
    return [(int(index), *corner.tolist()) for some in pairs for index, corner in some]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("batches", [1, 4, 9])
def test_the_next_pass_is_exactly_the_rest_and_later_ones_count_on(rain, batches, shuffle):
    loader = vstore.Loader(samples_of(rain), 8, shuffle=shuffle, prefetch=5)
    loader.set_epoch(3)
    whole, following = drawn(loader), drawn(loader)
    loader.set_epoch(3)
    resumed = vstore.Loader(samples_of(rain), 5, shuffle=shuffle)
    resumed.load_state_dict(state_after(loader, batches))
    assert drawn(resumed) == whole[8 * batches :]
    assert drawn(resumed) == following


def test_a_resumed_pass_can_be_resumed(rain):
    whole = served(vstore.Loader(samples_of(rain), 8))
    state = state_after(vstore.Loader(samples_of(rain), 8), 2)
    second, third = vstore.Loader(samples_of(rain), 3), vstore.Loader(samples_of(rain), 7)
    second.load_state_dict(state)
    assert second.state_dict() == state
    third.load_state_dict(state_after(second, 3))
    assert served(third) == whole[25:]


def test_after_a_whole_pass_the_state_is_the_next_epoch(rain):
    loader, resumed = (vstore.Loader(samples_of(rain), 8, drop_last=True) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert served(resumed) == served(loader) != []


def test_set_epoch_keeps_a_loaded_state_only_of_that_epoch(rain):
    loader = vstore.Loader(samples_of(rain), 8)
    first, second = served(loader), served(loader)
    state = state_after(vstore.Loader(samples_of(rain), 8), 2)
    for epoch, expected in enumerate([first[16:], second]):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert served(loader) == expected


@pytest.mark.parametrize(("cache_bytes", "mixing"), [(0, "cache"), (SMALL_CACHE, "full")])
def test_the_rest_is_exact_with_another_cache_or_mixing(rain, cache_bytes, mixing):
    whole = served(vstore.Loader(samples_of(rain), 8))
    resumed = vstore.Loader(samples_of(rain, cache_bytes), 8, mixing=mixing)
    assert served(resumed) != whole
    resumed.load_state_dict(state_after(vstore.Loader(samples_of(rain), 8), 3))
    assert served(resumed) == whole[24:]


def test_the_state_of_one_rank_serves_the_others(rain):
    first, second = (vstore.Loader(samples_of(rain), 8, rank=r, world_size=2) for r in range(2))
    whole = served(second)
    second.load_state_dict(state_after(first, 2))
    assert served(second) == whole[16:]


def test_the_world_size_can_change_only_between_epochs(rain):
    before = vstore.Loader(samples_of(rain), 8, rank=0, world_size=2)
    after = vstore.Loader(samples_of(rain), 8, rank=2, world_size=3)
    with pytest.raises(vstore.UsageError, match="world_size of 2"):
        after.load_state_dict(state_after(before, 2))
    list(before)
    after.load_state_dict(before.state_dict())
    assert served(after) == samples_of(rain).shuffled(0, 2, 2, 3).indices.tolist()


def test_a_world_size_that_is_looked_up_is_checked_by_the_pass(rain):
    alone = vstore.Loader(samples_of(rain), 8)
    alone.load_state_dict(state_after(vstore.Loader(samples_of(rain), 8, rank=0, world_size=2), 1))
    with pytest.raises(vstore.UsageError, match="world_size of 2"):
        list(alone)


def test_other_items_of_the_same_number_are_refused(rain):
    samples, windows = samples_of(rain), vstore.Reader(rain.store).windows(4)
    pairs = [
        (samples, samples_of(rain, seed=1)),
        (samples, samples_of(rain, crop={"y": 5, "x": 4})),
        (samples, samples[::-1]),
        (samples, windows),
        (samples[:30], samples[1:31]),
        (windows[:30], windows[1:31]),
    ]
    for saved, other in pairs:
        assert len(saved) == len(other)
        with pytest.raises(vstore.UsageError, match="other items"):
            vstore.Loader(other, 8).load_state_dict(state_after(vstore.Loader(saved, 8), 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=1"),
        ({"shuffle": False}, "shuffle=False"),
        ({"position": 70}, "past its epoch's end"),
        ({"position": -1}, "not what state_dict"),
        ({"step": 3}, "not what state_dict"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(rain, change, message):
    loader = vstore.Loader(samples_of(rain), 8)
    state = loader.state_dict()
    with pytest.raises(vstore.UsageError, match=message):
        loader.load_state_dict(state | change)
    assert loader.state_dict() == state


def test_after_an_update_the_error_names_the_snapshot_that_resumes(tmp_path):
    rain = hourly_rain(tmp_path, days=1)
    state = state_after(vstore.Loader(vstore.Reader(rain.store).windows(2), 8), 1)
    rain_file(rain.source, 1)
    vstore.build(rain.source, rain.store)
    (snapshot,) = state["snapshots"]
    with pytest.raises(vstore.UsageError, match=f"snapshot {snapshot}"):
        vstore.Loader(vstore.Reader(rain.store).windows(2), 8).load_state_dict(state)
    resumed = vstore.Loader(vstore.Reader(rain.store, ref=snapshot).windows(2), 20)
    resumed.load_state_dict(state)
    (batch,) = resumed
    assert len(batch["index"]) == 15
    same(batch["RR"][:, 0], rain.values.values[batch["index"]])


def test_other_statistics_are_refused(rain):
    reader = vstore.Reader(rain.store)
    before, after = (
        vstore.Loader(vstore.samples({"x": reader.stream("RR", normalize={"RR": (1, std)})}), 4)
        for std in (2, 3)
    )
    with pytest.raises(vstore.UsageError, match="statistics"):
        after.load_state_dict(state_after(before, 1))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_finished_epoch_goes_on_with_other_items_of_a_grown_store(tmp_path, drop_last):
    rain = hourly_rain(tmp_path, days=1)
    before = vstore.Loader(vstore.Reader(rain.store).samples(2, 1), 8, drop_last=drop_last)
    at_last_batch = state_after(before, len(before))
    before.set_epoch(0)
    list(before)
    rain_file(rain.source, 1)
    vstore.build(rain.source, rain.store)
    longer = vstore.Reader(rain.store).samples(2, 4)
    following = longer.shuffled(epoch=1).indices.tolist()
    for state, passes in [(at_last_batch, [[], following]), (before.state_dict(), [following])]:
        after = vstore.Loader(longer, 3)
        after.load_state_dict(state)
        assert [served(after) for _ in passes] == passes
