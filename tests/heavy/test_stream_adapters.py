"""Samples of two stores in PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.streams import GLOBE, random_field, reader_of
from torch.utils.data import DataLoader

import vstore
import vstore.torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")

RAIN = random_field("rain", list(range(24)))
AIR = random_field("p", [0, 6, 12, 18], level=("level", [850, 500]), **GLOBE)[..., ::2, ::2] + 1e5


def with_total(item):
    return item | {"total": item["rain"].sum(axis=0)}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    radar, model = (reader_of(tmp_path_factory.mktemp("store"), file) for file in (RAIN, AIR))
    figures = {"p_850": (1e5, 2), "p_500": (1e5 + 4, 3)}
    streams = {
        "rain": radar.stream(at=["0h", "1h"], transform="log1p", normalize={"rain": (1, 2)}),
        "air": model.stream(["p", "sin_latitude"], match="previous", normalize=figures),
    }
    return vstore.samples(streams, crop={"lat": 4, "lon": 4}).map(with_total)


@pytest.mark.parametrize("method", ["fork", "spawn", "threads"])
def test_an_epoch_of_tensors(samples, method):
    batches = vstore.torch.Loader(samples, 4)
    if method != "threads":
        dataset = vstore.torch.ShuffledDataset(samples)
        batches = DataLoader(dataset, 4, num_workers=2, multiprocessing_context=method, timeout=120)
    first, hours = samples[0]["rain_times"][0], []
    for batch in batches:
        rain, air = (samples.denormalize(name, batch[name]) for name in ("rain", "air"))
        for row, (y, x) in enumerate(batch["corner"].tolist()):
            hours.append(hour := int(batch["rain_times"][row, 0] - first) // 3_600_000_000)
            assert_allclose(rain[row, :, 0], RAIN[hour : hour + 2, y : y + 4, x : x + 4], 1e-5)
            assert_allclose(air[row, 0, :2], AIR[hour // 6], 2e-7)
        assert_array_equal(batch["total"], batch["rain"].sum(dim=1))
    assert sorted(hours) == list(range(23))


def test_gradients_pass_through_denormalize(samples):
    guess = torch.tensor(samples[0]["rain"], requires_grad=True)
    samples.denormalize("rain", guess).sum().backward()
    assert_allclose(guess.grad, 2 * np.exp(2 * samples[0]["rain"] + 1), 1e-5)


def test_half_precision_is_widened(samples):
    physical = samples.denormalize("air", torch.tensor(samples[0]["air"]).half())
    assert_allclose(physical[0, :2], AIR[0], atol=0.02)
