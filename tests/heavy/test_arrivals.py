"""More draws of forecast archives than the core tests can afford."""

import pytest
from hypothesis import given, settings
from support.arrivals import archives, check_arrivals


@settings(max_examples=40)
@given(archives(is_grib=False))
def test_netcdf(archive):
    check_arrivals(archive)


@settings(max_examples=20)
@given(archives(is_grib=True))
def test_grib(archive):
    pytest.importorskip("eccodes")
    check_arrivals(archive)
