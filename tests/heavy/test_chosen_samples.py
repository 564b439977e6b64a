"""Selections, tiles, members and concatenations in the workers of a DataLoader."""

import pytest
import torch
from numpy.testing import assert_allclose
from support.chosen import FIELDS, assert_all_served, chosen_samples
from torch.utils.data import DataLoader

import vstore
import vstore.torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return chosen_samples(tmp_path_factory.mktemp("chosen"))


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_ranks_with_workers_serve_each_sample_once(samples, method, workers):
    rows = []
    for rank in range(2):
        dataset = vstore.torch.ShuffledDataset(samples, rank=rank, world_size=2)
        loader = DataLoader(
            dataset, 5, num_workers=workers, multiprocessing_context=method, timeout=120
        )
        for batch in loader:
            batch["v"] = samples.denormalize("v", batch["v"], part=batch["part"])
            rows += [
                {k: v[row].numpy() for k, v in batch.items()} for row in range(len(batch["v"]))
            ]
    assert_all_served(rows)


def test_a_config_passes_the_default_load_of_a_checkpoint(samples, tmp_path):
    torch.save({"data": samples.to_config()}, tmp_path / "last.ckpt")
    again = vstore.from_config(torch.load(tmp_path / "last.ckpt")["data"])
    item = again[torch.tensor([-1, 0])][0]
    physical = again.denormalize("v", item["v"], part=item["part"])
    assert_allclose(physical[0, 0], FIELDS[1][4, 1, 2:, 3:], rtol=1e-6)


def test_a_plain_dataloader_gives_no_batch_the_times_of_one_window(samples):
    windows = vstore.Reader(samples.to_config()["concat"][0]["streams"]["v"]["store"]).windows(2)
    assert type(next(iter(DataLoader(windows, 3)))) is dict
