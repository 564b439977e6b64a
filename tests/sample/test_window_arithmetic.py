"""Window arithmetic against a plain enumeration."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from vstore.sample.schedule import Extent, Schedule
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis

STEP = 60
extents = st.one_of(
    st.builds(Extent, st.integers(1, 6), st.just(True)),
    st.builds(Extent, st.integers(20, 400), st.just(False)),
)


def enumerated(due, stored, schedule, gaps):
    """Each window as its list of due stamps."""
    length, step = schedule.length, schedule.step
    if step.in_steps:
        starts = [stamp for stamp in due if stamp >= schedule.start][:: step.amount]
    else:
        starts = range(schedule.start, due[-1] + STEP, step.amount)
    end = min(schedule.end, due[-1] + STEP)
    for start in starts:
        if length.in_steps:
            stamps = [stamp for stamp in due if start <= stamp < end][: length.amount]
            complete = len(stamps) == length.amount
        else:
            stamps = [stamp for stamp in due if start <= stamp < start + length.amount]
            complete = start + length.amount <= end
        whole = stamps and set(stamps) <= set(stored)
        if complete and start > due[0] - STEP and (whole or gaps != "skip"):
            yield stamps


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([1, 1, 1, 1, 2, 3, 9]), min_size=1, max_size=25),
    st.builds(
        Schedule,
        extents,
        extents,
        st.integers(-200, 600),
        st.integers(300, 4000),
    ),
    st.sampled_from(["skip", "fill"]),
)
def test_windows_are_those_of_the_definition(distances, schedule, gaps):
    assume(2 * distances.count(1) >= len(distances))
    stored = (50 + STEP * np.cumsum([0, *distances])).tolist()
    axis = TimeAxis(np.array(stored), 1000, "standard")
    assume(len(axis.periods) == 1)
    found, begins = [], schedule.begins(axis)
    if gaps == "skip":
        begins = begins[schedule.have_every_step(axis, begins)]
    for first, stop in zip(*schedule.positions(axis, begins), strict=True):
        positions = np.arange(first, stop)
        found.append(axis.ticks_at(positions).tolist())
        indices = [stored.index(stamp) if stamp in stored else -1 for stamp in found[-1]]
        assert axis.steps_at(positions).tolist() == indices
    assert found == list(enumerated(list(range(50, stored[-1] + 1, STEP)), stored, schedule, gaps))


def test_1416_hours_give_1405_windows():
    hour = 3600 * 10**6
    axis = TimeAxis(np.arange(1416) * hour, 1000, "standard")
    schedule = Schedule(Extent(12 * hour, False), Extent(hour, False), 0, axis.span[1])
    assert len(schedule.begins(axis)) == 1405


@given(st.integers(-(10**10), 10**11), st.sampled_from(["standard", "noleap", "360_day", "julian"]))
def test_instants_survive_formatting(seconds, calendar):
    instant = seconds * dates.SECOND
    assert dates.parse_instant(dates.format_instant(instant, calendar), calendar) == instant
