"""Our own unpacking of GRIB against ecCodes, bit for bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import grib, packings
from support.processes import cli

import vstore
from vstore.codecs.grib import decode_by_eccodes, decode_into
from vstore.codecs.grib.unpacking import unpack_into

SEEDS = st.integers(0, 2**32)


def assert_as_eccodes(data, size):
    ours, theirs = np.zeros((2, size), "f4")
    chunk = memoryview(data)
    assert unpack_into(chunk, ours)
    decode_by_eccodes(chunk, theirs)
    np.testing.assert_array_equal(ours.view("u4"), theirs.view("u4"))


@pytest.mark.parametrize("packing", packings.PACKINGS)
@settings(max_examples=25)
@given(seed=SEEDS)
def test_any_width_scale_bitmap_and_scanning(packing, seed):
    assert_as_eccodes(*packings.drawn(packing, seed))


@pytest.mark.parametrize("packing", ["simple", "ccsds", "complex"])
def test_fields_of_several_blocks(packing):
    for seed in range(3):
        assert_as_eccodes(*packings.drawn(packing, seed, shape=(331, 433)))


@pytest.mark.parametrize("packing", ["grid_complex", "grid_complex_spatial_differencing"])
def test_groups_as_eccodes_writes_them(packing):
    values = np.add.outer(np.sin(np.arange(40) / 5), np.cos(np.arange(50) / 7))
    assert_as_eccodes(grib.message(values, packingType=packing), values.size)


def test_a_ccsds_stream_that_ends_early_is_an_error():
    data = grib.message(grib.cells(0, (40, 50)), packingType="grid_ccsds")
    short = packings.with_sections(data, {7: grib.sections(data)[7][5:-200]})
    with pytest.raises(ValueError, match="ends before"):
        decode_into(short, np.empty(2000, "f4"))


def test_a_flipped_bit_in_a_png_image_is_an_error():
    data, size = packings.drawn("png", 0)
    changed = bytearray(data)
    changed[-30] ^= 1
    with pytest.raises(ValueError, match="PNG"):
        decode_into(changed, np.empty(size, "f4"))


def test_a_code_is_found_whatever_its_decimal_scale():
    for decimal in range(4):
        data = grib.message(np.array([[-999.0, -99, 0, 5]]) * 10**decimal)
        packing = bytearray(grib.sections(data)[5][5:])
        packing[12:14] = decimal.to_bytes(2)
        out = np.empty(4, "f4")
        decode_into(packings.with_sections(data, {5: packing}), out, no_coverage=-999)
        assert np.isnan(out).tolist() == [True, False, False, False]


def test_a_decimal_scale_passes_the_deep_check(source, store):
    data = grib.message(grib.cells(0))
    packing = bytearray(grib.sections(data)[5][5:])
    packing[12:14] = (5).to_bytes(2)
    grib.write(source / "a.grib2", packings.with_sections(data, {5: packing}))
    vstore.build(source, store, jobs=1)
    cli("verify", store, "--deep")
