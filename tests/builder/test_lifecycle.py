"""Any sequence of adding, replacing, removing, killing and reopening, against the files."""

import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import killable
from support.files import rain_file
from support.oracle import open_segments, same, truth

import vstore
from vstore.storage import commits


class Killed(BaseException):
    """Like a signal, nothing catches it; test_faults.py sends real ones."""


class Archive(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.source, self.store = self.folder / "source", self.folder / "store"
        self.versions = {}
        self.built = {}

    def teardown(self):
        shutil.rmtree(self.folder)

    def write(self, day, steps, chunk):
        version = self.versions[day] = max([0, *self.versions.values(), *self.built.values()]) + 1
        rain_file(
            self.source, day, steps=steps, shape=(4, 5), version=version, chunks=(chunk, 4, 5)
        )

    def record(self):
        self.built, self.expected = dict(self.versions), truth(self.source)

    @initialize(misfits=st.sampled_from(["copy", "segment"]))
    def start(self, misfits):
        self.write(3, 4, 2)
        vstore.build(self.source, self.store, misfits=misfits)
        self.record()

    @rule(day=st.integers(0, 6), steps=st.sampled_from([4, 4, 3]), chunk=st.sampled_from([2, 2, 1]))
    def add_backfill_or_replace(self, day, steps, chunk):
        self.write(day, steps, chunk)

    @precondition(lambda self: len(self.versions) > 1)
    @rule(data=st.data())
    def remove(self, data):
        day = data.draw(st.sampled_from(sorted(self.versions)))
        (self.source / f"rain_{day:03}.nc").unlink()
        del self.versions[day]

    @precondition(lambda self: self.versions != self.built)
    @rule(checkpoints=st.booleans())
    def build(self, checkpoints):
        with patch.object(commits, "CHECKPOINT_CHUNKS", 1 if checkpoints else 10**6):
            vstore.build(self.source, self.store, prune=True)
        self.record()
        same(open_segments(self.store).RR, self.expected)

    @precondition(lambda self: self.versions != self.built)
    @rule(point=st.sampled_from(["scan", "write", "checkpoint"]), count=st.integers(1, 3))
    def kill(self, point, count):
        owner, name = killable.POINTS[point]
        original, passings = getattr(owner, name), []

        def fatal(*arguments):
            original(*arguments)
            passings.append(name)
            if len(passings) == count:
                raise Killed

        try:
            with patch.object(owner, name, fatal), patch.object(commits, "CHECKPOINT_CHUNKS", 1):
                vstore.build(self.source, self.store, prune=True)
        except Killed:
            return
        self.record()

    @invariant()
    def a_reopened_reader_serves_the_last_build_or_refuses(self):
        reader = vstore.Reader(self.store)
        same(reader.times, self.expected.time)
        for day, version in self.built.items():
            period = f"2010-01-{day + 1:02}", f"2010-01-{day + 1:02}T12"
            if self.versions.get(day) == version:
                same(reader.read(*period)["RR"], self.expected.sel(time=period[0]))
                continue
            try:
                copied = reader.read(*period)["RR"]
            except vstore.VstoreError:
                continue
            same(copied, self.expected.sel(time=period[0]))


TestArchive = pytest.mark.timeout(900)(Archive.TestCase)
TestArchive.settings = settings(max_examples=20, stateful_step_count=15)
