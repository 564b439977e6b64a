"""Digests are kept in stores for years, so they depend on values and their meaning alone."""

from types import SimpleNamespace

import numpy as np
import pytest

from vstore.builder.scan.study import study
from vstore.builder.sources.source import FileVariable

NUMBERS = np.array([1, 2, 3], "<i2")
PACKED = {"scale_factor": 0.5, "_FillValue": -1}


def digest(values=NUMBERS, attrs=PACKED, dim="x"):
    variable = FileVariable("", "v", (dim,), values.shape, values.dtype, attrs)
    return study(SimpleNamespace(read=lambda *_: values), variable, None, steps=None).digest


def test_a_digest_stays_what_it_was():
    """If this fails, raise SCAN_VERSION."""
    assert digest() == "01195e4152d15fe6d9137e7e2165f2cd"


def test_byte_order_and_descriptions_change_no_digest():
    assert digest(NUMBERS.astype(">i2"), PACKED | {"long_name": "other"}) == digest()


@pytest.mark.parametrize(
    "change",
    [
        {"values": NUMBERS[::-1]},
        {"dim": "y"},
        {"attrs": PACKED | {"scale_factor": 0.25}},
        {"attrs": PACKED | {"add_offset": 1.0}},
        {"attrs": PACKED | {"_FillValue": 2}},
        {"attrs": PACKED | {"_Unsigned": "true"}},
        {"attrs": PACKED | {"units": "days since 2000-01-01"}},
    ],
)
def test_other_values_or_another_meaning_change_it(change):
    assert digest(**change) != digest()
