"""GeoTIFF through its parser and in stores. tests/heavy compares it with GDAL."""

import io
import tarfile
import warnings

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.files import rain_file
from support.oracle import open_plain
from support.processes import cli

import vstore
from vstore.builder.sources.manifests import URL, registry_of
from vstore.builder.sources.tiff.parser import TiffParser
from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError

tifffile = pytest.importorskip("tifffile")
geotiff = pytest.importorskip("support.tiff").geotiff
pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs")

CELLS = np.arange(20 * 24, dtype="u2").reshape(20, 24)
BY_NAME = {"time_from_name": "%Y%m%d", "jobs": 1}


def parsed(data):
    return TiffParser()(URL, registry_of(View.of_bytes(data)))


def opened(cells, **how):
    data = geotiff(io.BytesIO(), cells, **how).getvalue()
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        return xr.open_zarr(parsed(data), consolidated=False, zarr_format=3, chunks=None)


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40)),
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    compression=st.sampled_from([None, "lzw", "zlib", "zstd", "packbits", "lzma"]),
    has_predictor=st.booleans(),
    how=st.fixed_dictionaries({"byteorder": st.sampled_from("<>"), "bigtiff": st.booleans()}),
    cut=st.just({"tile": (16, 32)}) | st.fixed_dictionaries({"rowsperstrip": st.integers(1, 50)}),
    planar=st.sampled_from(["contig", "separate"]),
)
def test_any_layout_gives_its_cells(shape, dtype, compression, has_predictor, how, cut, planar):
    cells = np.random.default_rng(shape).normal(0, 60, shape).clip(-120, 120)
    cells = (abs(cells) if "u" in dtype else cells).astype(dtype)
    cells[:, 0, 0] = 7
    if len(cells) > 1:
        how = how | {"planarconfig": planar}
    else:
        cells = cells[0]
    how = how | cut | {"compression": compression, "predictor": has_predictor and bool(compression)}
    served = opened(cells, no_data=7, **how).band_data
    assert_array_equal(served, np.where(cells == 7, np.nan, cells))


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_bands_with_scales_of_their_own_are_variables(planar):
    items = [(0, "scale", 0.5), (0, "unittype", "mm"), (1, "offset", -3), (1, "description", "T")]
    ds = opened(np.stack([CELLS, CELLS + 1]), items=items, planarconfig=planar, compression="lzw")
    assert_array_equal(ds.band_1, CELLS / 2)
    assert_array_equal(ds.band_2, CELLS - 2.0)
    assert (ds.band_1.units, ds.band_2.long_name) == ("mm", "T")


@pytest.mark.parametrize("compression", ["zlib", "lzw"])
@pytest.mark.parametrize(("no_data", "empty"), [(None, 0), (-1, np.nan), ("nan", np.nan)])
def test_a_sparse_tile_is_no_data_or_else_zero(compression, no_data, empty):
    tiles = iter([np.ones((16, 16), "f4"), None])
    how = {"shape": (16, 32), "dtype": "f4", "tile": (16, 16), "compression": compression}
    assert_array_equal(opened(tiles, no_data=no_data, **how).band_data[0, 15:17], [1, empty])


@pytest.mark.parametrize("text", ["-3.40282e+38", "-3.4028234663852886e+38", "-3,40282346639e+38"])
def test_the_lowest_float_is_no_data_however_it_is_spelled(text):
    cells = np.array([[np.finfo("f4").min, float(text.replace(",", ".")), 1]], "f4")
    assert_array_equal(opened(cells, no_data=text).band_data, [[np.nan, np.nan, 1]])


def test_coordinates_are_those_of_the_cells_centres():
    area, point = (opened(CELLS, keys={1024: 2, 1025: kind, 2048: 4326}) for kind in (1, 2))
    assert (area.lat[0], area.lon[0], point.lat[0], point.lon[0]) == (49.75, 10.25, 50, 10)
    utm = opened(CELLS, keys={1024: 1, 3072: 32632}, corner=(499_500, 500), size=1000)
    assert (utm.x[0], utm.y[0], utm.x.units) == (500_000, 0, "m")
    assert_allclose([utm.lat[0, 0], utm.lon[0, 0]], [0, 9], atol=1e-6)
    assert utm.crs.grid_mapping_name == "transverse_mercator"


def test_a_file_cut_anywhere_is_refused():
    data = geotiff(io.BytesIO(), CELLS, no_data=-9999, compression="lzw", rowsperstrip=8).getvalue()
    for length in range(8, len(data), 13):
        with pytest.raises(UnfitFileError, match="truncated"):
            parsed(data[:length])


def test_a_tag_that_cannot_be_read_is_not_taken_for_absent():
    file = geotiff(io.BytesIO(), CELLS, no_data=65535)
    file.seek(0)
    at, data = tifffile.TiffFile(file).pages[0].tags[42113].offset, bytearray(file.getvalue())
    data[at + 11] = 0x7F
    with pytest.raises(UnfitFileError, match="damaged"):
        parsed(data)


def test_an_updated_store_serves_its_bands_everywhere(source, store):
    days = [np.stack([CELLS, 2 * CELLS]) + day for day in range(3)]
    how = {"no_data": 2, "items": [(0, "scale", 0.25), (1, "scale", 0.25)], "rowsperstrip": 8}
    for day, cells in enumerate(days):
        geotiff(source / f"rain_2020010{day + 1}.tif", cells, compression="lzw", predictor=2, **how)
        if day:
            assert vstore.build(source, store, **BY_NAME).copied_bytes == 0
    expected = np.where(np.equal(days, 2), np.nan, days) / 4
    assert_array_equal(open_plain(store).band_data, expected)
    cli("stats", store)
    reader = vstore.Reader(store)
    assert_array_equal(reader.read()["band_data"], expected)
    assert_allclose(reader.stats()["band_data"].levels.mean, np.nanmean(expected, axis=(0, 2, 3)))
    cli("verify", store, "--deep")


def test_a_further_image_is_named_and_can_be_left_out(source, store):
    geotiff(source / "20200101.tif", CELLS)
    tifffile.imwrite(source / "20200101.tif", CELLS + 1, append="force")
    with pytest.raises(vstore.BuildError, match=r"(?s)image_2.*--variables"):
        vstore.build(source, store, **BY_NAME)
    vstore.build(source, store, variables=["band_data"], **BY_NAME)
    assert_array_equal(open_plain(store).band_data, [CELLS])


@pytest.mark.parametrize("how", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_pictures_beside_an_archive_are_passed_over(source, store, how):
    picture = np.zeros((8, 8, 3), "u1")
    tifffile.imwrite(source / "map_20200101.tif", picture, photometric="rgb", **how)
    with pytest.raises(vstore.BuildError, match="--time-from-name"):
        vstore.build(source, store, jobs=1)
    with pytest.raises(vstore.BuildError, match="--variables band_data"):
        vstore.build(source, store, **BY_NAME)
    rain_file(source, 0)
    geotiff(source / "grey_20200101.tiff", CELLS)
    (source / "empty.tif").touch()
    assert "Passed over 3 files" in str(vstore.build(source, store, jobs=1))
    assert "band_data" not in vstore.open_dataset(store)


def auxiliary(band="", rest=""):
    return f'<PAMDataset>{rest}<PAMRasterBand band="1">{band}</PAMRasterBand></PAMDataset>'


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("tif.msk", "II*\0", "mask"),
        ("tif.aux.xml", auxiliary("<NoDataValue>0.00000000000000E+00</NoDataValue>"), "no-data"),
        ("tif.aux.xml", auxiliary("<Scale>0.1</Scale>"), "scale"),
        ("tif.aux.xml", auxiliary(rest="<GeoTransform>9,.5,0,50,0,-.5</GeoTransform>"), "place"),
        ("tif.aux.xml", auxiliary(rest="<SRS>EPSG:3035</SRS>"), "projection"),
    ],
)
def test_a_sidecar_that_overrules_the_image_is_refused(source, store, name, content, what):
    geotiff(source / "20200101.tif", CELLS)
    (source / f"20200101.{name}").write_text(content)
    with tarfile.open(source / "day.tar", "w") as archive:
        for member in ("20200101.tif", f"20200101.{name}"):
            archive.add(source / member, member)
    for chosen in ("*.tif", "day.tar"):
        with pytest.raises(vstore.BuildError, match=f"(?s){name} has the {what}.*gdal_translate"):
            vstore.build(source / chosen, store, **BY_NAME)


def test_sidecars_that_repeat_the_image_do_no_harm(source, store):
    geotiff(source / "20200101.tif", CELLS, no_data=3)
    place = "<SRS>OGC:CRS84</SRS><GeoTransform> 1e1, 0.5, 0, 50, 0, -0.5</GeoTransform>"
    band = '<NoDataValue>3.0E+00</NoDataValue><Metadata><MDI key="MEAN">2</MDI></Metadata>'
    (source / "20200101.tif.aux.xml").write_text(auxiliary(band, place))
    (source / "20200101.tfw").write_text("0.5\n0\n0\n-0.5\n10.25\n49.75\n")
    vstore.build(source, store, **BY_NAME)
    assert_array_equal(open_plain(store).band_data, [np.where(CELLS == 3, np.nan, CELLS)])
    tifffile.imwrite(source / "20200101.tif", CELLS)
    (source / "20200101.tif.aux.xml").unlink()
    with pytest.raises(vstore.BuildError, match="tfw has the place"):
        vstore.build(source, store, **BY_NAME)


@pytest.mark.parametrize("chosen", ["", "*.tif", "20200102.tif"])
def test_an_update_notices_sidecars_and_opens_only_their_images(source, store, chosen):
    def update():
        return vstore.build(source / chosen, store, **BY_NAME)

    for day in (1, 2):
        geotiff(source / f"2020010{day}.tif", CELLS)
    update()
    (sidecar := source / "20200102.tif.aux.xml").write_text(auxiliary())
    assert [update().scanned, update().scanned] == [1, 0]
    sidecar.write_text(auxiliary("<Scale>0.1</Scale>"))
    with pytest.raises(vstore.BuildError, match="xml has the scale"):
        update()
    sidecar.unlink()
    assert [update().scanned, update().scanned] == [1, 0]


def test_what_a_producer_notes_is_kept_as_text():
    items = '<Item name="Gain">0.5</Item><Item name="lat#units">degrees</Item>'
    tag = 42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"
    tifffile.imwrite(file := io.BytesIO(), CELLS, extratags=[tag])
    assert parsed(file.getvalue()).root.metadata.attributes == {"Gain": "0.5"}


def test_a_fixed_field_joins_netcdf_files_of_its_grid(source, store):
    place = {"lat": 49.75 - np.arange(20) / 2, "lon": 10.25 + np.arange(24) / 2}
    times = {"time": np.array(["2020-01-01"], "M8[ns]")}
    xr.Dataset({"t": ((*times, *place), [CELLS])}, times | place).to_netcdf(source / "t.nc")
    geotiff(source / "height.tif", CELLS)
    vstore.build(source, store, static=["band_data"], jobs=1)
    assert open_plain(store).band_data.sel(lat=49.25, lon=10.75) == CELLS[1, 1]
