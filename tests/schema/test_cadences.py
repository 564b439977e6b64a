"""Cadences, their periods and their gaps, from stamps alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vstore.schema.timeaxis import TimeAxis

MINUTE = 60 * 10**6


def axis_of(distances):
    return TimeAxis(np.cumsum([0, *distances]) * MINUTE, 1000, "standard")


@settings(max_examples=100)
@given(
    st.permutations([5, 10, 60, 360]),
    st.lists(st.tuples(st.integers(16, 60), st.integers(0, 3)), min_size=1, max_size=3),
)
def test_each_cadence_has_its_period_and_its_gaps(cadences, stretches):
    distances, periods, gaps = [], [], []
    for cadence, (count, lacking) in zip(cadences, stretches, strict=False):
        periods.append((len(distances), len(distances) + count, cadence * MINUTE))
        if lacking:
            gaps.append((len(distances) + 8, lacking))
        distances += [cadence] * 8 + [cadence * (lacking + 1)] + [cadence] * (count - 9)
    axis = axis_of(distances)
    assert [(period.first, period.last, period.cadence) for period in axis.periods] == periods
    assert axis.gaps() == gaps
    due = axis.ticks_at(np.arange(axis.position_count))
    assert set(np.diff(due)) == {cadence for _, _, cadence in periods}
    assert axis.positions_before(due).tolist() == list(range(len(due)))


@pytest.mark.parametrize(
    ("distances", "cadence", "gaps"),
    [
        ([60] * 9 + [120] * 8 + [60] * 9, "1h", 8),
        ([60] * 9 + [120] * 60 + [60] * 9, "1h and 2h", 0),
        ([60, 60, 180, 60], "1h", 1),
        ([60, 180, 120, 420, 240], "irregular", 0),
        ([], "single", 0),
    ],
)
def test_an_outage_is_no_cadence(distances, cadence, gaps):
    axis = axis_of(distances)
    assert (axis.describe_cadence(), len(axis.gaps())) == (cadence, gaps)
