"""Samples that use every way of choosing at once, and what an epoch of them must hold."""

import itertools

from numpy.testing import assert_allclose

import vstore
from support.streams import in_hours, random_field, reader_of

MEMBERS = ("number", [3, 5], {"standard_name": "realization"})
FIELDS = [random_field("v", [*range(6)], number=MEMBERS, y=4, x=6) + mean for mean in (0, 50)]


def chosen_samples(folder):
    parts = []
    for number, field in enumerate(FIELDS):
        reader = reader_of(folder / str(number), field)
        streams = {
            "v": reader.stream(member="each", normalize={"v": (50 * number, 2)}),
            "far": reader.stream(at="4h"),
        }
        parts.append(vstore.samples(streams, crop={"y": 2, "x": 3}))
    return vstore.concat(parts).without("far").select(hours=[1, 4]).tiles()


def assert_all_served(rows):
    """`v` holds physical values."""
    served = []
    for row in rows:
        part, member, (y, x) = int(row["part"]), int(row["v_member"]), row["corner"].tolist()
        hour = int(in_hours(row["v_times"])[0])
        expected = FIELDS[part].sel(number=member)[hour, y : y + 2, x : x + 3]
        assert_allclose(row["v"][0, 0], expected, rtol=1e-6)
        served.append((part, hour, member, y, x))
    assert sorted(served) == list(itertools.product([0, 1], [1, 4], [3, 5], [0, 2], [0, 3]))
