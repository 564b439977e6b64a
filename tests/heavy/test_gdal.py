"""GeoTIFF as GDAL writes it, against what GDAL reads from it."""

import warnings

import numpy as np
import pyproj
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.oracle import open_plain
from support.processes import cli

import vstore
from vstore.builder.sources.manifests import URL, registry_of
from vstore.builder.sources.tiff.parser import TiffParser
from vstore.builder.sources.view import View

rasterio = pytest.importorskip("rasterio")
warp = pytest.importorskip("rasterio.warp")
pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs")

DEGREES = rasterio.Affine(0.5, 0, 10, 0, -0.25, 50)
METRES = rasterio.Affine(2000, 0, 400_000, 0, -1000, 300_000)
TILES = {"tiled": True, "blockxsize": 16, "blockysize": 32}


def write(path, cells, *, change=lambda file: None, **how):
    shape = dict(zip(("count", "height", "width"), cells.shape, strict=True))
    how = {"driver": "GTiff", "crs": "EPSG:4326", "transform": DEGREES} | how
    with rasterio.open(path, "w", dtype=cells.dtype, **shape, **how) as file:
        file.write(cells)
        change(file)
    return path


def by_gdal(path):
    with rasterio.open(path) as file:
        cells = file.read(masked=True).astype("f8").filled(np.nan)
        return cells * np.reshape(file.scales, (-1, 1, 1)) + np.reshape(file.offsets, (-1, 1, 1))


def by_parser(path):
    store = TiffParser()(URL, registry_of(View.of_bytes(path.read_bytes())))
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        return xr.open_zarr(store, consolidated=False, zarr_format=3, chunks=None)


def bands_of(ds):
    fields = [ds[name].values for name in sorted(ds.data_vars) if name.startswith("band_")]
    return np.concatenate([field.reshape(-1, *field.shape[-2:]) for field in fields])


def cells_of(dtype, shape=(3, 45, 37)):
    cells = np.random.default_rng(shape).uniform(0, 120, shape).astype(dtype)
    cells[:, : shape[1] * 3 // 4, : shape[2] // 2] = 0
    return cells


@settings(max_examples=200)
@given(
    shape=st.tuples(st.sampled_from([1, 2, 3, 5]), st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"]),
    compress=st.sampled_from(
        ["none", "lzw", "deflate", "zstd", "packbits", "lzma", "lerc", "lerc_deflate", "lerc_zstd"]
    ),
    predictor=st.integers(1, 3),
    cut=st.just(TILES) | st.fixed_dictionaries({"blockysize": st.integers(1, 40)}),
    how=st.fixed_dictionaries(
        {
            "interleave": st.sampled_from(["pixel", "band"]),
            "endianness": st.sampled_from(["little", "big"]),
            "bigtiff": st.sampled_from(["yes", "no"]),
            "sparse_ok": st.booleans(),
            "nodata": st.sampled_from([None, 0, 7]),
        }
    ),
)
def test_any_layout(tmp_path, shape, dtype, compress, predictor, cut, how):
    cells, predictor = cells_of(dtype, shape), min(predictor, 3 if "f" in dtype else 2)
    if "f" in dtype:
        cells[-1, -1, -1] = cells[:, 0, -1] = np.nan
    if "lerc" in compress:
        how, predictor = how | {"endianness": "little"}, 1
    path = write(tmp_path / "a.tif", cells, compress=compress, predictor=predictor, **cut, **how)
    assert_array_equal(bands_of(by_parser(path)), by_gdal(path))


def scale(*scales):
    def change(file):
        file.scales, file.offsets = scales, [-32] * len(scales)

    return change


def mask(file):
    file.write_mask(np.tri(file.height, file.width, dtype=bool))


ONE = (1, 45, 37)
REFERENCED = {
    "plain": (cells_of("i2", ONE), {"nodata": 0, "change": scale(0.5)}),
    "planes": (cells_of("f4"), {"interleave": "band", "endianness": "big"}),
    "scales": (cells_of("u2"), {"compress": "deflate", "change": scale(0.5, 0.1, 2)}),
    "sparse": (cells_of("u1", ONE), {"compress": "deflate", "sparse_ok": True, **TILES}),
    "empty": (cells_of("u1", ONE) * 0, {"compress": "lzw", "sparse_ok": True, "nodata": 0}),
    "holes": (cells_of("f4", ONE), {"compress": "zstd", "sparse_ok": True, "nodata": 0, **TILES}),
    "cog": (cells_of("f4", (1, 300, 300)), {"driver": "COG", "blocksize": 128, "predictor": 3}),
    "lerc": (np.where(cells_of("f4") > 99, np.nan, cells_of("f4")), {"compress": "lerc"}),
    "grey jpeg": (cells_of("u1", ONE), {"compress": "jpeg", "blockysize": 16}),
    "rgb jpeg": (cells_of("u1"), {"compress": "jpeg", **TILES}),
    "ycbcr jpeg": (cells_of("u1"), {"compress": "jpeg", "photometric": "ycbcr", **TILES}),
    "half floats": (cells_of("f4", ONE), {"nbits": 16, "compress": "deflate", "predictor": 3}),
}
COPIED = {
    "mask": (cells_of("u1"), {"change": mask}),
    "one bit": (cells_of("u1", ONE) % 2, {"nbits": 1}),
    "twelve bits": (cells_of("u2", ONE), {"nbits": 12, "nodata": 0}),
    "webp": (cells_of("u1"), {"compress": "webp", "webp_lossless": True}),
}


@pytest.mark.parametrize("case", REFERENCED | COPIED)
def test_a_store_serves_what_gdal_reads(case, source, store):
    cells, how = (REFERENCED | COPIED)[case]
    paths = [write(source / f"2020010{n}.tif", np.roll(cells, n, 0), **how) for n in (1, 2)]
    report = vstore.build(source, store, time_from_name="%Y%m%d", jobs=1)
    assert bool(report.copied_bytes) == (case in COPIED)
    plain = open_plain(store)
    for step, path in enumerate(paths):
        assert_array_equal(bands_of(plain.isel(time=step)), by_gdal(path))
    cli("verify", store, "--deep")


PLACES = [
    "EPSG:3035",
    "EPSG:3857",
    "EPSG:2056",
    "EPSG:2263",
    "EPSG:25832+5783",
    "ESRI:54009",
    "ESRI:102003",
    "+proj=stere +lat_0=90 +lat_ts=60 +lon_0=10 +R=6370040",
    "+proj=stere +lat_0=-90 +lat_ts=-71 +lon_0=20 +ellps=WGS84",
    "+proj=stere +lat_0=90 +k=0.97 +lon_0=10 +x_0=1000 +a=6378137 +b=6356752",
    "+proj=stere +lat_0=56 +lon_0=10.5 +datum=WGS84",
    "+proj=sterea +lat_0=52 +lon_0=5 +k=0.9999 +x_0=155000 +y_0=463000 +ellps=bessel",
    "+proj=laea +lat_0=55 +lon_0=10 +x_0=1950000 +y_0=-2100000 +ellps=WGS84",
    "+proj=lcc +lat_0=38 +lat_1=30 +lat_2=45 +lon_0=-97 +x_0=7000 +R=6371229",
    "+proj=lcc +lat_0=25 +lat_1=25 +lon_0=-95 +k_0=0.99 +ellps=GRS80",
    "+proj=aea +lat_1=-18 +lat_2=-36 +lon_0=132 +y_0=5000 +ellps=GRS80 +units=us-ft",
    "+proj=aeqd +lat_0=60 +lon_0=25 +ellps=WGS84",
    "+proj=tmerc +lat_0=49 +lon_0=-2 +k=0.9996 +x_0=400000 +y_0=-100000 +ellps=airy",
    "+proj=utm +zone=33 +ellps=intl",
    "+proj=merc +lat_ts=20 +lon_0=-160 +R=6371200",
    "+proj=merc +k=0.9 +lon_0=110 +ellps=WGS84",
    "+proj=somerc +lat_0=47 +lon_0=7.4 +x_0=600000 +y_0=200000 +ellps=bessel",
    "+proj=omerc +lat_0=4 +lonc=102 +alpha=323 +gamma=323.1 +k=0.9998 +no_uoff +ellps=GRS80",
    "+proj=sinu +lon_0=0 +R=6371007.181",
    "+proj=cea +lat_ts=30 +lon_0=5 +datum=WGS84",
    "+proj=eqc +lat_ts=40 +lon_0=5 +datum=WGS84",
    "+proj=geos +h=35785831 +lon_0=9.5 +a=6378169 +b=6356583.8",
    "+proj=gnom +lat_0=44 +lon_0=11 +R=6371000",
    "+proj=lcc +lat_1=46.8 +lat_0=46.8 +k_0=0.99987 +x_0=600000 +ellps=clrk80ign +pm=paris",
]
GRIDS = [
    *((crs, METRES, "Area") for crs in PLACES),
    ("+proj=laea +lat_0=50 +x_0=9000 +R=6371000 +units=km", DEGREES, "Area"),
    ("+proj=longlat +R=6371229", DEGREES, "Area"),
    ("EPSG:4807", DEGREES, "Area"),
    ("EPSG:4326", DEGREES, "Point"),
    ("EPSG:4326", rasterio.Affine(1, 0, -20, 0, 1, -30), "Area"),
    ("EPSG:32632", rasterio.Affine(900, 300, 400_000, 200, -800, 5_000_000), "Point"),
]


@pytest.mark.parametrize(("crs", "transform", "kind"), GRIDS, ids=str)
def test_cells_lie_where_gdal_puts_them(tmp_path, crs, transform, kind):
    how = {
        "crs": crs,
        "transform": transform,
        "change": lambda f: f.update_tags(AREA_OR_POINT=kind),
    }
    path = write(tmp_path / "a.tif", cells_of("u1", (1, 5, 7)), **how)
    with rasterio.open(path) as file:
        x, y = file.xy(*np.indices(file.shape).reshape(2, -1))
        lon, lat = warp.transform(file.crs, "EPSG:4326", x, y)
    ds = by_parser(path)
    for name, expected in (("lat", lat), ("lon", lon)):
        served = ds[name].broadcast_like(ds.band_data).transpose(*ds.band_data.dims)
        assert_allclose(served.values.ravel(), expected, atol=2e-5)
    to_degrees = pyproj.Transformer.from_crs(pyproj.CRS.from_cf(ds.crs.attrs), 4326, always_xy=True)
    assert_allclose(to_degrees.transform(x, y), [lon, lat], atol=2e-5)
