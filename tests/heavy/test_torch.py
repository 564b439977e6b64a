"""Real DataLoaders, and real DDP on gloo over loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from support.oracle import open_plain, same, truth
from torch.utils.data import DataLoader

import vstore
from vstore.processes.parallel import core_count
from vstore.read.executor import default_threads
from vstore.torch import MapDataset, ShuffledDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


class WithStatic(torch.utils.data.Dataset):
    """Reads a chunk that the store holds, which takes Icechunk in the worker."""

    def __init__(self, reader):
        self.reader, self.windows = reader, reader.windows("12h", "6h")

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        children = [child.pid for child in psutil.Process().children()]
        window = self.windows[index]
        return window, window.times.astype("i8"), self.reader.static("height"), children


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_after_the_parent_has_built_read_and_used_icechunk(method, source, built):
    reader, expected, height = vstore.Reader(built), truth(source), open_plain(built).height
    reader.read()
    loader = DataLoader(
        WithStatic(reader), None, num_workers=2, multiprocessing_context=method, timeout=120
    )
    spawned = set()
    for index, (window, times, static, children) in enumerate(loader):
        same(window["RR"], expected[6 * index : 6 * index + 12])
        same(times.numpy().astype(reader.times.dtype), expected.time[6 * index : 6 * index + 12])
        same(static, height)
        spawned.update(children)
    assert index == 10
    assert len(spawned) == 2 or method != "fork"
    alive = [psutil.Process(pid) for pid in spawned if psutil.pid_exists(pid)]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(alive, 3)[1])


def test_windows_batch_as_they_are(source, built):
    batch = next(iter(DataLoader(vstore.Reader(built).windows(3), 4, num_workers=1, timeout=60)))
    same(batch["RR"], [truth(source)[first : first + 3] for first in range(4)])
    assert not hasattr(batch, "times")


def test_a_workers_error_names_the_file(source, built):
    windows = vstore.Reader(built).windows(3)
    (source / "rain_001.nc").unlink()
    with pytest.raises(vstore.VstoreError, match=r"rain_001\.nc"):
        list(DataLoader(windows, 4, num_workers=2, timeout=60))


def indices(loader):
    return [batch["index"].tolist() for batch in loader]


@pytest.mark.parametrize(("workers", "method"), [(0, None), (3, "fork"), (2, "spawn")])
def test_epochs_with_persistent_workers(workers, method, source, built):
    dataset, expected = (
        ShuffledDataset(vstore.Reader(built).windows(3), batch_size=4),
        truth(source),
    )
    options = {"persistent_workers": True, "timeout": 120, "multiprocessing_context": method}
    loader = DataLoader(dataset, 4, num_workers=workers, **(options if workers else {}))
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(indices(loader))
        assert sorted(np.concatenate(orders[-1])) == list(range(70))
    assert orders[0] == orders[2] != orders[1]
    for done in (1, 5, len(orders[0]) - 1):
        dataset.set_epoch(0, batches_done=done, batch_size=4)
        assert indices(loader) == orders[0][done:]
    dataset.set_epoch(2)
    for batch in loader:
        same(batch["RR"], [expected[first : first + 3] for first in batch["index"].tolist()])
        same(
            batch["times"][:, 0].numpy().astype("M8[us]"),
            expected.time.values[batch["index"].tolist()],
        )


def test_set_epoch_reaches_the_crops_of_persistent_workers(built):
    dataset = MapDataset(vstore.Reader(built).samples(2, 1, crop={"y": 4, "x": 4}))
    loader = DataLoader(dataset, 70, num_workers=1, persistent_workers=True, timeout=60)
    corners = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        corners.append(next(iter(loader))["corner"].tolist())
    assert corners[0] == corners[2] != corners[1]


def test_workers_share_the_cores():
    loader = DataLoader(
        range(2), None, num_workers=2, collate_fn=lambda _: default_threads(), timeout=60
    )
    assert sum(loader) <= max(2, core_count())


DDP = """
import json, sys, torch, vstore
from vstore.torch import ShuffledDataset
store, meeting, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=2, rank=int(rank))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(10, 1))
seen = []
dataset = ShuffledDataset(vstore.Reader(store).samples(3, 1))
for batch in torch.utils.data.DataLoader(dataset, 4, num_workers=2, timeout=100):
    model(batch["input"].nan_to_num()).sum().backward()
    seen += batch["index"].tolist()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
print(json.dumps(seen))
"""


def test_two_ddp_processes(built):
    meeting, environment = built.with_name("meeting"), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", DDP, built, meeting, rank],
            stdout=subprocess.PIPE,
            env=environment,
        )
        for rank in "01"
    ]
    try:
        first, second = (json.loads(rank.communicate(timeout=200)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert len(first) == len(second) == 34
    assert len({*first, *second}) == 68
