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
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support import killable
from support.arrivals import subsets, write_grib, write_netcdf
from support.files import CUBE, Var, axes, deflated, noise, write
from support.oracle import assert_exact
from support.paging import assert_as_fresh, small_pages
from support.runs import assert_runs

import vstore
from vstore.builder.plan import misfits
from vstore.builder.write import origins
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
        self.patches.enter_context(patch.object(origins, "STEPS_PER_ORIGIN_PAGE", chunks))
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


STYLES = {
    "usual": ("f4", {}, {}),
    "shuffled": ("f4", {}, {"shuffle": False}),
    "raw": ("f4", {}, None),
    "packed": ("i2", {"scale_factor": 0.5, "_FillValue": 3}, {}),
    "counts": ("i2", {}, {}),
    "other fill": ("i2", {"_FillValue": 7}, {}),
}


class Misfits(Growing):
    """Files that are stored in several ways, so that the majority and the budget decide."""

    def populate(self, data):
        budget = data.draw(st.sampled_from([0, 400, 10**6]))
        self.patches.enter_context(patch.object(misfits, "AUTO_COPY_BYTES", budget))
        self.patches.enter_context(patch.object(misfits, "AUTO_COPY_SHARE", 0))
        self.versions, self.chunk = itertools.count(), data.draw(st.sampled_from([1, 1, 2]))
        self.usual = data.draw(st.sampled_from(["usual", "counts"]))
        for slot in (1, 2, 4, 5, 6, 7):
            self.add(slot, None, None, "both")

    @rule(
        slot=st.integers(0, 9),
        rain=st.none() | st.sampled_from(sorted(STYLES)),
        snow=st.none() | st.sampled_from(["shuffled", "counts"]),
        names=st.sampled_from(["both", "both", "rain", "snow"]),
    )
    def add(self, slot, rain, snow, names):
        version, variables = next(self.versions), axes(2.0 * slot + np.arange(2))
        for name, style in {"rain": rain, "snow": snow}.items():
            dtype, attrs, create = STYLES[style or self.usual]
            create = {} if create is None else deflated(self.chunk, 4, 5, **create)
            if names in (name, "both"):
                variables[name] = Var(CUBE, noise((name, version), (2, 4, 5), dtype), attrs, create)
        name = f"{slot * 7 % 10}-{slot}.nc"
        write(self.source / name, variables)
        self.files[name], self.is_built = slot, False

    @rule(style=st.none() | st.sampled_from(["shuffled", "packed"]))
    def go_on(self, style):
        """After a change, files that are like the last one continue its segment or its copies."""
        for _ in range(2):
            self.add(max(self.files.values()) + 1, style, None, "both")
            self.update()

    def check(self):
        assert_exact(self.store, self.source, plain=False)
        super().check()


class Runs(Growing):
    """Forecasts that gain and lose runs, variables, leads and members."""

    def populate(self, data):
        self.options = {
            "forecasts": True,
            "misfits": data.draw(st.sampled_from(["auto", "segment"])),
        }
        self.is_packed = data.draw(st.booleans())
        for run, member in itertools.product((6, 12, 18), (0, 1)):
            self.add(run, member, ["t"], [0, 3], False)

    @rule(
        run=st.sampled_from([0, 6, 12, 18, 24, 30]),
        member=st.sampled_from([0, 1, 1, 4]),
        names=st.sampled_from([["t"], ["t"], ["t", "u"]]),
        leads=st.sampled_from([[0, 3], [0, 3, 6], [0, 3, 6, 9]])
        | subsets([0, 1, 3, 6]).map(sorted),
        is_odd=st.sampled_from([False] * 5 + [True]),
    )
    def add(self, run, member, names, leads, is_odd):
        name = f"{member}-{run}.data"
        places = list(itertools.product(names, [run], leads, [member]))
        self.files[name], self.is_built = self.write(self.source / name, places, is_odd), False

    @rule(more=st.sampled_from([(3, 0), (0, 1), (3, 1)]))
    def grow(self, more):
        """A new last run brings a new last lead or member."""
        _, *labels = zip(*itertools.chain(*self.files.values()), strict=True)
        run, lead, member = map(max, labels)
        self.add(run + 6, member + more[1], ["t"], [0, max(lead + more[0], 3)], False)
        self.update()

    def write(self, path, places, is_odd):
        packed = self.is_packed != is_odd
        return write_netcdf(path, places, scalars=False, order=(0, 1, 2), chunk=1, packed=packed)

    def check(self):
        held = defaultdict(set)
        for name, *place in itertools.chain(*self.files.values()):
            held[name].add(tuple(place))
        assert_runs(self.store, held, plain=self.options["misfits"] == "auto")
        super().check()


class GribRuns(Runs):
    def write(self, path, places, is_odd):
        pytest.importorskip("eccodes")
        return write_grib(path, places)


def _case(machine, examples):
    case = pytest.mark.timeout(900)(machine.TestCase)
    # Shrinking a failure would take many minutes.
    case.settings = settings(max_examples=examples, stateful_step_count=14, phases=[Phase.generate])
    return case


TestSeries, TestRuns, TestGribRuns = _case(Series, 20), _case(Runs, 10), _case(GribRuns, 10)
TestMisfits = _case(Misfits, 12)
