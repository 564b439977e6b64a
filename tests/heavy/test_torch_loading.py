"""`vstore.torch.Loader`, and the lengths, epochs and resumes of `ShuffledDataset`."""

import copy
import itertools
import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support.files import CUBE, Var, cube, noise
from support.loading import SMALL_CACHE, count_decodes, hourly_rain, served
from support.oracle import same
from support.states import first_cells, released_items, released_states
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import vstore
from vstore.torch import Loader, MapDataset, ShuffledDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes|set_vital)")


@pytest.fixture(scope="module")
def rain(tmp_path_factory):
    return hourly_rain(tmp_path_factory.mktemp("rain"), days=3)


@pytest.fixture(scope="module")
def windows(rain):
    """There are 67."""
    return vstore.Reader(rain.store, cache_bytes=SMALL_CACHE).windows(6)


def order_of(windows, epoch, rank=0, world_size=1):
    return windows.shuffled(0, epoch, rank, world_size).indices.tolist()


def batches_of(dataset, workers, size=4, kind=DataLoader, **options):
    return kind(dataset, size, num_workers=workers, timeout=100 if workers else 0, **options)


class Beginning(torch.utils.data.IterableDataset):
    def __init__(self, dataset, count):
        self.dataset, self.count = dataset, count

    def __iter__(self):
        return itertools.islice(self.dataset, self.count)


@contextmanager
def process_group(rank, world_size):
    torch.distributed.init_process_group(
        "fake", rank=rank, world_size=world_size, store=FakeStore()
    )
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def test_tensors_have_the_values_of_the_files_and_stay_the_callers(rain, windows):
    batches = list(Loader(windows, 8, pin_memory=True))
    assert served(batches) == order_of(windows, 0)
    for batch in batches:
        assert [value.dtype for value in batch.values()] == [torch.float32, *[torch.int64] * 2]
        assert batch["RR"].is_pinned() == torch.cuda.is_available()
        same(batch["RR"], rain.values.values[batch["index"].numpy()[:, None] + np.arange(6)])


def test_what_a_mapped_function_gives_is_collated_as_by_a_dataloader(rain):
    def augment(item):
        return torch.from_numpy(item["input"]), item["target"][..., ::-1], {"name": "RR", "w": 0.5}

    samples = vstore.Reader(rain.store).samples(1, 1).map(augment)
    inputs, targets, facts = next(iter(Loader(samples, 3, shuffle=False)))
    same(inputs[:, 0, 0], rain.values[:3])
    same(targets[:, 0, 0], rain.values[1:4, :, ::-1])
    assert (facts["name"], facts["w"].tolist()) == (["RR"] * 3, [0.5] * 3)


def test_wide_unsigned_integers_become_signed_and_dates_are_refused(source, store):
    counts = noise("counts", (2, 4, 5), "u2") + np.uint16(60_000)
    seen = Var(("time",), [0.0, 1], {"units": "days since 2000-01-01"})
    cube(source / "a.nc", [0, 1], extra={"n": Var(CUBE, counts), "seen": seen})
    vstore.build(source, store)
    (batch,) = Loader(vstore.Reader(store, "n").windows(2))
    assert batch["n"].dtype == torch.int32
    same(batch["n"][0], counts)
    with pytest.raises(vstore.UsageError, match="seen holds datetime64"):
        list(Loader(vstore.Reader(store, "seen").windows(2)))


def test_a_loader_looks_its_rank_up_at_each_pass(windows):
    loader = Loader(windows, 8)
    with process_group(2, 3):
        assert (len(loader), served(loader)) == (3, order_of(windows, 0, 2, 3))
    assert (len(loader), served(loader)) == (9, order_of(windows, 1))


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_dataset_made_before_the_process_group_is_shared_out(windows, workers, method):
    dataset = ShuffledDataset(windows, batch_size=4)
    loader = batches_of(dataset, workers, multiprocessing_context=method)
    with process_group(1, 2):
        assert (len(loader), served(loader)) == (9, order_of(windows, 0, 1, 2))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("workers", "size"), [(0, 5), (3, 5), (4, 32)])
def test_the_length_of_a_dataloader_is_true(windows, workers, size, drop_last):
    dataset = ShuffledDataset(windows, batch_size=size)
    loader = batches_of(dataset, workers, size, drop_last=drop_last)
    batches = list(loader)
    assert len(loader) == len(batches)
    assert served(batches) == order_of(windows, 0)[: size * len(batches)]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_pass_is_the_next_epoch_even_after_a_broken_off_one(windows, workers, persistent):
    dataset = ShuffledDataset(windows, batch_size=4)
    loader = batches_of(dataset, workers, persistent_workers=persistent)
    for epoch in range(4):
        # The workers of every pass then get the same seeds.
        torch.manual_seed(0)
        if epoch == 1:
            assert served([next(iter(loader))]) == order_of(windows, 1)[:4]
        else:
            assert served(loader) == order_of(windows, epoch)


def test_a_copy_counts_its_own_epochs(windows):
    dataset = ShuffledDataset(windows, batch_size=4)
    dataset.set_epoch(2)
    twin = copy.deepcopy(dataset)
    loader = batches_of(twin, 1, persistent_workers=True)
    assert served(loader) == order_of(windows, 2)
    twin.set_epoch(7)
    assert served(loader) == order_of(windows, 7)
    assert served(batches_of(dataset, 0)) == order_of(windows, 2)


@pytest.mark.parametrize("workers", [0, 3])
def test_with_its_batch_size_a_dataset_resumes_with_any_workers(windows, workers):
    dataset = ShuffledDataset(windows, batch_size=4)
    dataset.set_epoch(1, batches_done=5)
    assert served(batches_of(dataset, workers)) == order_of(windows, 1)[20:]
    assert served(batches_of(dataset, workers)) == order_of(windows, 2)


def test_without_it_counting_batches_is_refused(windows):
    with pytest.raises(vstore.UsageError, match=r"ShuffledDataset\(\.\.\., batch_size=\)"):
        ShuffledDataset(windows).set_epoch(0, batches_done=5, batch_size=4)


@pytest.mark.parametrize(
    ("workers", "persistent", "batch_size"),
    [(0, False, None), (0, False, 4), (2, False, 4), (2, True, None)],
)
def test_a_look_at_a_batch_leaves_a_rank_its_share(windows, workers, persistent, batch_size):
    dataset = ShuffledDataset(windows, rank=1, world_size=2, batch_size=batch_size)
    loader = batches_of(dataset, workers, persistent_workers=persistent)
    next(iter(loader))
    for epoch in range(3):
        assert sorted(served(loader)) == sorted(order_of(windows, epoch, 1, 2))


def test_masked_cells_become_nan_in_tensors(rain):
    samples = vstore.Reader(rain.store).samples(1)
    wet = samples.map(lambda item: {"wet": np.ma.masked_less(item["input"], 1)})
    for loader in (Loader(wet, 3, shuffle=False), DataLoader(MapDataset(wet), 3)):
        same(next(iter(loader))["wet"][:, 0, 0], rain.values[:3].where(rain.values[:3] >= 1))
    with pytest.raises(vstore.UsageError, match="masked array of int64"):
        list(Loader(samples.map(lambda item: np.ma.masked_less(item["corner"], 1)), 3))


def test_a_map_dataset_reads_a_batch_at_once_unless_a_subclass_changes_items(rain, monkeypatch):
    class Doubled(MapDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["RR"]

    windows, decodes = (
        vstore.Reader(rain.store, cache_bytes=0).windows(3),
        count_decodes(monkeypatch),
    )
    (batch,) = DataLoader(MapDataset(windows), batch_sampler=[[2, 0, -1, 1]])
    assert (batch["index"].tolist(), set(decodes.values())) == ([2, 0, 69, 1], {1})
    same(batch["RR"][:, 0], rain.values[[2, 0, 69, 1]])
    same(next(iter(DataLoader(Doubled(windows), 2)))[:, 0], 2 * rain.values[:2])


@released_states("ShuffledDataset")
def test_a_released_state_of_a_dataset_resumes(case):
    dataset = ShuffledDataset(released_items(case["items"]), rank=1, world_size=2, batch_size=3)
    dataset.load_state_dict(case["state"])
    assert first_cells(batches_of(dataset, 2, 3)) == case["rest"]


@released_states("StatefulDataLoader")
def test_a_released_state_of_torchdata_resumes(case):
    dataset = ShuffledDataset(released_items(case["items"]), batch_size=case["batch_size"])
    loader = batches_of(dataset, case["workers"], 4, StatefulDataLoader)
    loader.load_state_dict(case["state"])
    assert first_cells(loader) == case["rest"]


def test_the_state_of_a_dataset_or_a_loader_resumes_with_any_workers(windows):
    dataset, loader = ShuffledDataset(windows), Loader(windows, 4)
    for saver, batches in ((dataset, batches_of(dataset, 0)), (loader, loader)):
        saver.set_epoch(3)
        next(iter(batches))
        resumed = ShuffledDataset(windows, batch_size=5)
        resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
        assert served(batches_of(resumed, 2, 5)) == order_of(windows, 3)[4:]


def test_a_dataset_has_no_state_of_what_workers_served(windows):
    dataset = ShuffledDataset(windows)
    next(iter(batches_of(dataset, 1)))
    with pytest.raises(vstore.UsageError, match="StatefulDataLoader"):
        dataset.state_dict()


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_torchdata_resumes_in_the_saved_epoch_and_counts_on(windows, workers, batch_size):
    before, after = (
        batches_of(ShuffledDataset(windows, batch_size=batch_size), workers, 4, StatefulDataLoader)
        for _ in range(2)
    )
    before.dataset.set_epoch(3)
    batches = iter(before)
    first = served(next(batches) for _ in range(3))
    after.load_state_dict(before.state_dict())
    rest = served(after)
    assert rest == served(iter(lambda: next(batches, None), None))
    assert sorted(first + rest) == list(range(67))
    assert served(after) == served(before) != first + rest


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_resumes_after_a_whole_pass_with_the_next_epoch(windows, workers):
    before, after = (
        batches_of(ShuffledDataset(windows, batch_size=4), workers, 4, StatefulDataLoader)
        for _ in range(2)
    )
    before.dataset.set_epoch(3)
    list(before)
    after.load_state_dict(before.state_dict())
    assert served(after) == order_of(windows, 4)


def test_torchdata_with_other_items_is_refused(windows):
    before = batches_of(ShuffledDataset(windows[1:]), 2, 4, StatefulDataLoader)
    after = batches_of(ShuffledDataset(windows[:-1]), 2, 4, StatefulDataLoader)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    with pytest.raises(vstore.UsageError, match="other items"):
        list(after)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_ranks_that_stop_near_the_end_never_overlap(windows, batch_size):
    """A rank's worker may or may not have got to the two batches after the last that was used."""

    def next_pass(rank, asked):
        dataset = ShuffledDataset(windows, rank=rank, world_size=2, batch_size=batch_size)
        # This DataLoader asks its worker for just so many batches of two items.
        list(batches_of(Beginning(dataset, 2 * asked), 1, 2))
        try:
            return set(served(batches_of(dataset, 0)))
        except vstore.UsageError:
            with pytest.raises(vstore.UsageError, match="set_epoch on every rank"):
                list(batches_of(dataset, 1))
            dataset.set_epoch(5)
            assert served(batches_of(dataset, 0)) == order_of(windows, 5, rank, 2)
            return set()

    slow = {used: next_pass(0, used) for used in range(12, 17)}
    assert all(share.isdisjoint(next_pass(1, used + 2)) for used, share in slow.items())
    assert [used for used in slow if not slow[used]] == ([13, 14] if batch_size else [14, 15])
