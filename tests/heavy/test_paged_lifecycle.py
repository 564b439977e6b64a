"""Archives that grow, shrink and change in small pages: each update equals a fresh build."""

import itertools
import shutil
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support import killable
from support.arrivals import subsets, write_grib, write_netcdf
from support.files import CUBE, Var, axes, deflated, noise, write
from support.paging import assert_as_fresh, small_pages
from support.runs import assert_runs

import vstore
from vstore.schema import catalog
from vstore.storage import commits


class Killed(BaseException):
    pass


class Growing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.source, self.store = self.folder / "source", self.folder / "store"
        self.files, self.options, self.is_built = {}, {}, False
        self.patches = ExitStack()

    def teardown(self):
        self.patches.close()
        shutil.rmtree(self.folder)

    @initialize(records=st.integers(1, 3), chunks=st.sampled_from([3, 12, 8192]), data=st.data())
    def start(self, records, chunks, data):
        self.patches.enter_context(small_pages(records))
        self.patches.enter_context(patch.object(catalog, "CHUNKS_PER_PAGE", chunks))
        self.populate(data)
        self.build()

    def build(self):
        vstore.build(self.source, self.store, prune=True, jobs=1, **self.options)
        self.is_built = True

    def check(self):
        assert_as_fresh(self.store, self.source)

    @precondition(lambda self: len(self.files) > 3)
    @rule(data=st.data())
    def remove(self, data):
        name = data.draw(st.sampled_from(sorted(self.files)))
        (self.source / name).unlink()
        del self.files[name]
        self.is_built = False

    @precondition(lambda self: not self.is_built)
    @rule()
    def update(self):
        self.build()
        self.check()

    @precondition(lambda self: not self.is_built)
    @rule(count=st.integers(1, 6))
    def kill_at_a_checkpoint(self, count):
        """The files may change again before the build is resumed."""
        owner, name = killable.POINTS["checkpoint"]
        original, passings = getattr(owner, name), itertools.count(1)

        def fatal(*arguments):
            original(*arguments)
            if next(passings) == count:
                raise Killed

        try:
            with patch.object(owner, name, fatal), patch.object(commits, "CHECKPOINT_CHUNKS", 1):
                self.build()
        except Killed:
            return
        self.check()


class Series(Growing):
    """Along valid time, with side variables, holes, overlaps, and names out of order."""

    def populate(self, data):
        declared = data.draw(st.sampled_from([{}, {"rain": "step"}, {"rain": "6h"}]))
        self.options = {"on_overlap": "last", "accumulated": declared}
        self.versions = itertools.count()
        self.chunk = data.draw(st.sampled_from([1, 2]))
        for slot in (2, 4, 5, 6):
            self.add(slot, "")

    @rule(
        slot=st.integers(0, 9),
        oddity=st.sampled_from(
            ["", "", "more", "less", "overlap", "short", "chunks", "title", "height", "late"]
        ),
    )
    def add(self, slot, oddity):
        version, steps = next(self.versions), {"overlap": 4, "short": 1}.get(oddity, 2)
        hours = 2.0 * slot + np.arange(steps) + (oddity == "late") / 2
        shape, chunk = (steps, 4, 5), 1 if oddity == "chunks" else min(self.chunk, steps)
        since = {"units": f"hours since 2010-01-{slot + 1:02}"}
        variables = axes(hours, shape[1:]) | {
            "rain": Var(CUBE, noise(version, shape), {}, deflated(chunk, 4, 5)),
            "count": Var(("time",), np.arange(steps, dtype="i4") + version),
            "seen": Var(("time",), hours, since),
            "gain": Var((), 7.0 if oddity == "height" else 2.0),
        }
        if oddity == "more":
            variables["snow"] = Var(CUBE, noise(version, shape, "i2"), {}, deflated(chunk, 4, 5))
        if oddity == "less":
            del variables["count"]
        attrs = {"history": f"version {version}", "title": "other" if oddity == "title" else "rain"}
        name = f"{slot * 7 % 10}.nc"
        write(self.source / name, variables, attrs)
        self.files[name], self.is_built = slot, False


class Runs(Growing):
    """Forecasts that gain and lose runs, variables, leads and members."""

    def populate(self, data):
        self.options = {"forecasts": True}
        for run, member in itertools.product((6, 12, 18), (0, 1)):
            self.add(run, member, ["t"], [0, 3])

    @rule(
        run=st.sampled_from([0, 6, 12, 18, 24, 30]),
        member=st.sampled_from([0, 1, 1, 4]),
        names=st.sampled_from([["t"], ["t"], ["t", "u"]]),
        leads=st.just([0, 3]) | subsets([0, 1, 3, 6]).map(sorted),
    )
    def add(self, run, member, names, leads):
        name = f"{member}-{run}.data"
        places = list(itertools.product(names, [run], leads, [member]))
        self.files[name], self.is_built = self.write(self.source / name, places), False

    def write(self, path, places):
        return write_netcdf(path, places, scalars=False, order=(0, 1, 2), chunk=1, packed=False)

    def check(self):
        held = defaultdict(set)
        for name, *place in itertools.chain(*self.files.values()):
            held[name].add(tuple(place))
        assert_runs(self.store, held)
        super().check()


class GribRuns(Runs):
    def write(self, path, places):
        pytest.importorskip("eccodes")
        return write_grib(path, places)


def _case(machine, examples):
    case = pytest.mark.timeout(900)(machine.TestCase)
    case.settings = settings(max_examples=examples, stateful_step_count=14)
    return case


TestSeries, TestRuns, TestGribRuns = _case(Series, 20), _case(Runs, 10), _case(GribRuns, 10)
