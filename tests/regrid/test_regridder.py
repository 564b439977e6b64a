"""Weights between every kind of grid, against fields whose values are known everywhere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator
from support.grids import (
    mesh,
    octahedral,
    projected,
    regular,
    rotated,
    smooth,
    stations,
    stereographic,
)

from vstore import UsageError
from vstore.regrid import Regridder

GLOBAL = {
    "with poles": regular(np.arange(90, -91, -3), np.arange(0, 360, 3)),
    "without poles": regular(np.arange(-88.5, 90, 3), np.arange(-180, 180, 3)),
    "a meridian twice": regular(np.arange(-88.5, 90, 3), np.arange(0, 361, 3)),
    "longitude first": [part.T for part in regular(np.arange(-90, 91, 3), np.arange(0, 360, 3))],
    "rotated": rotated(np.arange(-88.5, 90, 3), np.arange(0, 360, 3)),
    "reduced": octahedral(32),
    "mesh": mesh(6000),
}
TARGETS = {
    "north pole": stereographic(90, 0, 150, 24),
    "south pole": stereographic(-88, 30, 150, 24),
    "date line": regular(np.arange(-20, 20, 1.7), np.arange(170, 195, 1.3)),
    "stations": stations(200, (-90, 90), (-180, 180)),
}


def regridded(source, target, values, method, starts=None, shape=None):
    """Hands over only the box of the source that the weights ask for."""
    shape = shape or target[0].shape
    weights = Regridder(*source, *target).weights(method, starts or [0] * len(shape), shape)
    first = values.ndim - len(weights.shape)
    for axis, (start, length) in enumerate(zip(weights.starts, weights.shape, strict=True), first):
        values = values.take(np.arange(start, start + length), axis, mode="wrap")
    out = np.empty((*values.shape[:first], *shape))
    weights.apply(values, out)
    return out


def distances(source, target):
    """The haversine, as (target, source)."""
    (lat, lon), (to_lat, to_lon) = (np.radians([a.ravel(), b.ravel()]) for a, b in (source, target))
    east = np.cos(lat) * np.cos(to_lat[:, None]) * np.sin((lon - to_lon[:, None]) / 2) ** 2
    return np.sin((lat - to_lat[:, None]) / 2) ** 2 + east


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", GLOBAL)
def test_a_smooth_field_comes_back_over_poles_and_seams(source, target):
    source, target = GLOBAL[source], TARGETS[target]
    assert_allclose(
        regridded(source, target, smooth(*source), "bilinear"), smooth(*target), atol=6e-3
    )


@pytest.mark.parametrize("source", GLOBAL)
def test_nearest_is_nearest_on_the_sphere(source):
    source, target = GLOBAL[source], TARGETS["stations"]
    numbers = np.arange(source[0].size, dtype=float).reshape(source[0].shape)
    taken, apart = regridded(source, target, numbers, "nearest"), distances(source, target)
    assert_allclose(apart[np.arange(len(taken)), taken.astype(int)], apart.min(axis=1), rtol=1e-9)


def test_bilinear_on_uneven_steps_equals_scipy():
    rng = np.random.default_rng(0)
    lat, lon = np.sort(rng.uniform(40, 60, 15))[::-1], np.sort(rng.uniform(-15, 20, 18))
    values, target = rng.normal(size=(15, 18)), stations(300, (38, 62), (-20, 25))
    expected = RegularGridInterpolator((lat, lon), values, bounds_error=False)(target)
    assert 30 < np.isnan(expected).sum() < 200
    assert_allclose(
        regridded(regular(lat, lon % 360), target, values, "bilinear"), expected, atol=1e-6
    )


@pytest.mark.parametrize("target", ["regular", "polar", "reduced", "mesh"])
@pytest.mark.parametrize("source", ["with poles", "rotated", "reduced", "mesh"])
def test_means_by_area_of_a_smooth_field(source, target):
    target = {
        "regular": regular(np.arange(-87.5, 90, 5), np.arange(-10, 20, 5)),
        "polar": stereographic(90, 0, 500, 9),
        "reduced": octahedral(12),
        "mesh": mesh(700),
    }[target]
    source = GLOBAL[source]
    assert_allclose(regridded(source, target, smooth(*source), "area"), smooth(*target), atol=0.05)


def test_means_by_area_keep_the_global_total():
    source = GLOBAL["without poles"]
    target = regular(np.arange(-86.4, 90, 7.2), np.arange(1, 360, 8))
    values = np.random.default_rng(0).exponential(size=source[0].shape)
    means = regridded(source, target, values, "area")
    before, after = (
        np.average(field, weights=np.cos(np.radians(grid[0])))
        for field, grid in ((values, source), (means, target))
    )
    assert after == pytest.approx(before, rel=1e-6)


def test_means_by_area_equal_those_of_a_fine_raster():
    """The projection keeps areas, so equal parts of its cells can be counted."""
    crs, km = "+proj=laea +lat_0=50 +lon_0=0 +R=6371000", np.arange(-19.5, 20) * 1e4
    parts = (km[:, None] + (np.arange(20) - 9.5) * 500).ravel()
    values = np.random.default_rng(0).exponential(size=(40, 40))
    edges = np.arange(49, 51.1, 0.5), np.arange(-1.5, 1.6, 0.5)
    places = [part.ravel() for part in projected(crs, parts, parts)]
    total = np.histogram2d(*places, edges, weights=np.kron(values, np.ones((20, 20))).ravel())[0]
    target = regular(*(side[1:] - 0.25 for side in edges))
    means = regridded(projected(crs, km, km), target, values, "area")
    assert_allclose(means, total / np.histogram2d(*places, edges)[0], rtol=1e-2)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "area"])
@pytest.mark.parametrize("kind", ["regular", "projected", "scattered"])
def test_cells_beyond_the_source_are_missing(kind, method):
    source = stereographic(50, 0, 30, 30)
    if kind != "projected":
        source = regular(np.arange(46.5, 54, 0.25), np.arange(-6, 6, 0.4))
    if kind == "scattered":
        source = [part.ravel() for part in source]
    target = regular(np.arange(40, 60, 0.7), np.arange(-15, 15, 0.9))
    out = regridded(source, target, smooth(*source), method)
    km = 2 * 6371 * np.sqrt(distances(source, target).min(axis=1)).reshape(out.shape)
    assert np.isnan(out[km > 45]).all()
    inner = (abs(target[0] - 50.2) < 3) & (abs(target[1]) < 5)
    assert_allclose(out[inner], smooth(*target)[inner], atol=5e-3)


def test_a_hole_in_a_mesh_is_not_bridged():
    lat, lon = mesh(6000)
    is_sea = (abs(lat) > 20) | (abs(lon - 100) > 20)
    source, target = (lat[is_sea], lon[is_sea]), (np.array([0.0, 0]), np.array([100.0, 150]))
    for method in ("nearest", "bilinear"):
        assert np.isnan(regridded(source, target, smooth(*source), method)).tolist() == [
            True,
            False,
        ]


def test_a_cell_needs_half_of_its_weight():
    source, target = regular([0, 1], [0, 1]), regular([0, 1], [0.25, 0.5, 0.75])
    values = np.array([[[4, np.nan], [4, 8]], [[4, 8], [np.nan, np.nan]]])
    expected = [[[4, 4, np.nan], [5, 6, 7]], [[5, 6, 7], [np.nan] * 3]]
    assert_allclose(regridded(source, target, values, "bilinear"), expected)


def test_a_disc_seen_from_space_has_cells_without_a_place():
    metres = np.linspace(-5.6e6, 5.6e6, 60)
    disc = projected("+proj=geos +h=35785831 +R=6371000", metres, metres)
    globe = GLOBAL["with poles"]
    seen = regridded(globe, disc, smooth(*globe), "bilinear")
    assert_allclose(seen, smooth(*disc), atol=6e-3)
    for method in ("nearest", "bilinear", "area"):
        back = regridded(disc, globe, seen, method)
        assert np.isnan(back[:, 30:90]).all()
        assert_allclose(back[20:40, :10], smooth(*globe)[20:40, :10], atol=0.05)


def test_a_crop_needs_few_cells_and_equals_that_part_of_the_whole():
    source, target = GLOBAL["with poles"], regular(np.linspace(40, 50, 150), np.arange(0, 360, 1.2))
    values = np.random.default_rng(0).normal(size=(2, 3, *source[0].shape))
    whole = np.roll(regridded(source, target, values, "bilinear"), 10, axis=-1)
    crop = regridded(source, target, values, "bilinear", (120, -10), (20, 21))
    assert_array_equal(crop, whole[..., 120:140, :21])
    weights = Regridder(*source, *target).weights("bilinear", (120, -10), (20, 21))
    assert (weights.starts, weights.shape) == ((13, 116), (2, 9))


def test_only_a_coarser_target_with_areas_gets_means_by_default():
    source = GLOBAL["with poles"]
    targets = [TARGETS["date line"], GLOBAL["without poles"], stations(900, (-90, 90), (0, 360))]
    targets += [stereographic(60, 0, 600, 9), octahedral(12), mesh(700)]
    methods = [Regridder(*source, *target).default_method for target in targets]
    assert methods == ["bilinear"] * 3 + ["area"] * 3
    with pytest.raises(UsageError, match="Stations have no area"):
        Regridder(*source, *stations(5)).weights("area", [0], [5])


def test_a_small_source_is_found_on_a_large_target():
    globe = regular(np.arange(-90, 90.1, 0.25), np.arange(0, 360, 0.25))
    regridder = Regridder(*stereographic(50, 10, 2, 30), *globe)
    assert regridder.overlaps((0, 0), globe[0].shape)
    assert regridder.default_method == "area"
    assert not regridder.overlaps((0, 0), (400, 1440))


def test_single_places():
    place, globe = (np.array(50.0), np.array(7.0)), GLOBAL["with poles"]
    assert_allclose(regridded(globe, place, smooth(*globe), "bilinear"), smooth(*place), atol=6e-3)
    pair = np.array([50.0, 51]), np.array([7.0, 7])
    assert_array_equal(regridded(place, pair, np.array(3.0), "nearest"), [3, np.nan])
