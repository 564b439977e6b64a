"""`Stream.stats` on chunks that span steps, levels and parts of the grid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.streams import random_field, store_of

import vstore
from vstore.read.executor import Executor
from vstore.sample.streams import statistics

FIELD = random_field("v", list(range(30)), level=("level", [3, 2, 1]), y=12, x=10)
FIELD.encoding = {"zlib": True, "chunksizes": (8, 2, 4, 5)}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return vstore.Reader(store_of(tmp_path_factory.mktemp("chunks"), FIELD, jobs=1), cache_bytes=0)


@pytest.mark.parametrize("most_cells", [100, 700, 5000])
def test_each_chunk_is_read_once_however_little_fits(reader, monkeypatch, most_cells):
    stream = reader.stream(transform={"v_2": "log"}, region={"y": slice(1, 11)})
    chunks, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *a, **k: chunks.extend(a[1].chunks) or run(*a, **k))
    monkeypatch.setattr(statistics, "_USUAL_CELLS", most_cells // 8)
    monkeypatch.setattr(statistics, "_MOST_CELLS", most_cells)
    found = stream.stats("2010-01-01T03")
    assert len(chunks) == len(set(chunks)) == 4 * 2 * 3 * 2
    values = FIELD.values[3:, :, 1:11].astype("f8")
    levels = [values[:, 0], np.log(values[:, 1]), values[:, 2]]
    assert_allclose(list(found.values()), [(own.mean(), own.std()) for own in levels], rtol=1e-6)


def test_sums_and_coarse_cells_are_whole_across_pieces(reader, monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_CELLS", 300)
    found = reader.stream("v_1", over="5h", reduce="sum", coarsen=2).stats()
    expected = FIELD[:, 2].rolling(time=5).sum().coarsen(y=2, x=2).mean()
    assert_allclose(found["v_1"], (expected.mean(), expected.std()), rtol=1e-5)
