"""Regridded, derived and summed streams in the workers of a DataLoader."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.streams import random_field, reader_of

import vstore
from vstore.regrid import Regridder

torch = pytest.importorskip("torch")


@pytest.fixture
def samples(tmp_path):
    onto = {"lat": np.linspace(-40, 40, 150), "lon": np.linspace(-60, 60, 140)}
    stream = reader_of(tmp_path, random_field("v", list(range(8)))).stream(
        ["root", "insolation"], over="2h", reduce="sum", derive={"root": "sqrt(v)"}, onto=onto
    )
    return vstore.samples({"x": stream}, crop={"lat": 32, "lon": 32})


def served(samples, start_method):
    loader = torch.utils.data.DataLoader(
        samples, 2, num_workers=1, multiprocessing_context=start_method
    )
    return np.concatenate([batch["x"].numpy() for batch in loader])


@pytest.mark.timeout(120)
def test_a_spawned_worker_builds_the_same_stream(samples):
    assert_array_equal(served(samples, "spawn"), [item["x"] for item in samples])


@pytest.mark.timeout(120)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_inherits_the_weights(samples, monkeypatch):
    monkeypatch.setattr(Regridder, "_shares", None)
    assert_array_equal(served(samples, "fork"), [item["x"] for item in samples])
