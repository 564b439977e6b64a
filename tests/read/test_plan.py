"""Requests for boxes, against the same boxes cut from the values that the files hold."""

import numpy as np
import pytest
from support.files import Var, axes, deflated, noise, write
from support.oracle import same, truth

import vstore
from vstore.read.archive import Archive
from vstore.read.plan import Request

SHAPE = (150, 200)


def sparse(seed, shape, dtype):
    values = noise(seed, shape)
    return np.where(values > 48, values, np.where(values < -49.5, 7, 0)).astype(dtype)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two files that are packed differently, and chunks of every kind."""
    folder = tmp_path_factory.mktemp("boxes")
    grid, fill = ("time", "y", "x"), {"_FillValue": 7}
    for part in range(2):
        shape = (4, *SHAPE)
        packing = fill | {"scale_factor": 0.5 + part, "add_offset": 1.0}
        variables = {
            "frames": Var(grid, sparse(f"f{part}", shape, "f4"), fill, deflated(1, *SHAPE)),
            "blocks": Var(grid, sparse(f"b{part}", shape, "i2"), packing, deflated(2, 140, 190)),
            "tiny": Var(grid, noise(f"t{part}", shape), fill, deflated(4, 40, 30)),
            "last": Var(
                ("y", "x", "time"), sparse(f"l{part}", (*SHAPE, 4), "f8"), {}, deflated(90, 200, 2)
            ),
            "series": Var(("time",), noise(f"s{part}", (4,)), {}, deflated(2)),
        }
        write(folder / "source" / f"{part}.nc", axes(np.arange(4.0) + 4 * part, SHAPE) | variables)
    vstore.build(folder / "source", folder / "store")
    values = {
        name: truth(folder / "source", name).transpose("time", ...).values for name in variables
    }
    return folder / "store", values


def random_request(rng, name, sizes):
    leading = tuple(rng.integers(1, 4, rng.integers(1, 4)))
    steps = rng.integers(-1, 6, (*leading[:-1], 1)) + np.arange(leading[-1])
    steps[rng.random(leading) < 0.1] = -1
    shape = tuple(int(rng.choice([1, n, rng.integers(1, n), rng.integers(1, 70)])) for n in sizes)
    kind = rng.choice(["inside", "wrapping", "by frame"])
    size = (*leading[:-1], leading[-1] if kind == "by frame" else 1, len(sizes))
    high = np.array(sizes, int) - np.array(shape, int) + 1
    return Request(
        name,
        steps,
        rng.integers(-60 * (kind == "wrapping"), high + 60 * (kind == "wrapping"), size),
        shape,
    )


def cut(values, request):
    out = np.full(request.out_shape, np.nan)
    starts = np.broadcast_to(request.starts, (*request.steps.shape, len(request.shape)))
    for box in np.ndindex(request.steps.shape):
        if request.steps[box] >= 0:
            sides = zip(starts[box], request.shape, values.shape[1:], strict=True)
            cells = np.ix_(*(np.arange(at, at + n) % size for at, n, size in sides))
            out[box] = values[request.steps[box]][cells]
    return out


@pytest.mark.parametrize("cache_bytes", [0, 700_000, None])
@pytest.mark.parametrize("seed", range(4))
def test_any_boxes_of_any_chunks_are_right(archive, cache_bytes, seed):
    store, values = archive
    reader, rng = (
        Archive.open(store, threads=2, cache_bytes=cache_bytes),
        np.random.default_rng(seed),
    )
    for _ in range(15):
        names = rng.choice(list(values), rng.integers(1, 4)).tolist()
        requests = [random_request(rng, name, values[name].shape[1:]) for name in names]
        dtype, stride = rng.choice(["f4", "f8"]), rng.integers(1, 3)
        outs = [np.zeros((*r.out_shape, stride), dtype)[..., 0] for r in requests]
        reader.fill(requests, outs)
        for request, out in zip(requests, outs, strict=True):
            same(out, cut(values[request.name], request).astype(dtype))


def test_a_plan_has_each_chunk_once_and_one_piece_for_consecutive_steps(archive):
    reader = Archive.open(archive[0])
    plan = reader.plan([Request("tiny", [[0, 1, 2], [1, 2, 3]], [5, 5], (10, 10))])
    assert (len(plan.chunks), len(plan.rows)) == (1, 2)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "fill"), [("f4", 1e20), ("i4", -2147483647)])
def test_a_fill_value_beyond_half_precision_is_masked_without_a_warning(tmp_path, dtype, fill):
    field = Var(("time", "y", "x"), np.array([[[1, fill]]], dtype), {"_FillValue": fill})
    write(tmp_path / "source" / "a.nc", axes([0.0], (1, 2)) | {"v": field})
    vstore.build(tmp_path / "source", tmp_path / "store")
    window = vstore.Reader(tmp_path / "store", dtype="float16", cache_bytes=0).windows(1)[0]
    same(window["v"], np.array([[[1, np.nan]]], "f2"))


def test_empty_requests_read_nothing(archive):
    reader = Archive.open(archive[0])
    assert reader.read("frames", []).shape == (0, *SHAPE)
    assert np.isnan(reader.read("frames", [-1, -1])).all()
    reader.fill([], [])
