"""Stored statistics and normalisation, against NumPy on the files."""

import json

import numpy as np
import pytest
from support.files import CUBE, Var, cube, noise, rain_file
from support.oracle import same, truth
from support.processes import cli, cli_json

import vstore


def assert_stats(stats, values, axis=None):
    values = np.asarray(values, "f8")
    np.testing.assert_allclose(stats.mean, np.nanmean(values, axis), rtol=1e-12)
    np.testing.assert_allclose(stats.std, np.nanstd(values, axis), rtol=1e-9)
    same(stats.min, np.nanmin(values, axis))
    same(stats.max, np.nanmax(values, axis))
    same(stats.count, np.isfinite(values).sum(axis))


@pytest.mark.parametrize(
    ("start", "end", "steps"),
    [
        (None, None, slice(None)),
        ("2010-01-01T05", "2010-01-03T02", slice(5, 50)),
        ("2010-01-02T03", "2010-01-02T04", slice(27, 28)),
    ],
)
def test_any_period_without_reading_data(start, end, steps, source, built):
    expected = truth(source)
    cli("stats", built)
    for path in source.iterdir():
        path.unlink()
    assert_stats(vstore.Reader(built).stats(start, end)["RR"], expected[steps])


def test_only_new_and_changed_steps_are_read_and_stale_figures_are_never_served(source, built):
    assert cli_json("stats", built)["computed_steps"] == 72
    before, old = vstore.Reader(built), truth(source)
    rain_file(source, 1, version=1)
    rain_file(source, -1)
    (source / "rain_002.nc").touch()
    vstore.build(source, built)
    with pytest.raises(vstore.VstoreError, match="new or changed steps"):
        vstore.Reader(built).stats("2010-01-01", "2010-01-03")
    assert_stats(vstore.Reader(built).stats("2010-01-03")["RR"], old[48:])
    assert cli_json("stats", built)["computed_steps"] == 48
    report = cli_json("stats", built)
    assert (report["computed_steps"], report["snapshot_id"]) == (
        0,
        vstore.Reader(built).snapshot_id,
    )
    assert_stats(vstore.Reader(built).stats()["RR"], truth(source))
    assert_stats(before.stats()["RR"], old)


@pytest.fixture
def levels(source, store):
    for n in range(2):
        extra = {
            "level": Var(("level",), [850.0, 500.0, 250.0]),
            "t": Var(
                ("time", "level", "y", "x"),
                1e9 + noise(n, (6, 3, 4, 5), "f8") * [[[1]], [[2]], [[3]]],
            ),
            "constant": Var(CUBE, np.full((6, 4, 5), 0.1, "f4")),
        }
        cube(source / f"{n}.nc", np.arange(6) + 6 * n, dtype="i2", extra=extra)
    vstore.build(source, store)
    cli("stats", store)
    return store


def test_by_level_and_far_from_zero(source, levels):
    stats = vstore.Reader(levels).stats()
    expected = truth(source, "t").values
    np.testing.assert_allclose(stats["t"].levels.std, expected.std((0, 2, 3)), rtol=1e-7)
    np.testing.assert_allclose(stats["t"].levels.mean, expected.mean((0, 2, 3)), rtol=1e-14)
    np.testing.assert_allclose(stats["t"].std, expected.std(), rtol=1e-7)
    assert_stats(stats["v"], truth(source, "v"))
    assert (stats["constant"].std, stats["v"].levels) == (0, None)


def test_normalize_uses_the_training_period_and_has_an_inverse(source, levels):
    reader = vstore.Reader(levels, normalize=(None, "2010-01-01T08"))
    window = reader.read()
    for name, axes in (("v", None), ("t", (0, 2, 3))):
        values = truth(source, name).values.astype("f8")
        mean, std = values[:8].mean(axes, keepdims=True), values[:8].std(axes, keepdims=True)
        np.testing.assert_allclose(window[name], (values - mean) / std, atol=1e-5)
        np.testing.assert_allclose(
            reader.denormalize(name, window[name]), values, atol=1e-4, rtol=0
        )
    assert not window["constant"].any()
    upper = {"level": slice(1, 3)}
    same(reader.read(region=upper)["t"], window["t"][:, 1:])
    np.testing.assert_allclose(reader.samples(2)[0]["input"][:, 1:4], window["t"][:2], atol=1e-5)


def test_weathergenerator_json(source, levels, tmp_path):
    cli("stats", levels, "--end", "2010-01-01T08", "--weathergen", tmp_path / "stats.json")
    listed = json.loads((tmp_path / "stats.json").read_text())
    assert listed["channels"] == ["v", "t_850", "t_500", "t_250", "constant"]
    assert listed["mean"][0] == pytest.approx(truth(source, "v")[:8].mean().item())
    assert listed["std"][-1] == 1
