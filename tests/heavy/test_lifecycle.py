"""Any sequence of adding, replacing, removing, killing and expiring, against the files."""

import itertools
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import icechunk
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import killable
from support.files import rain_file
from support.oracle import open_segments, same, truth
from support.processes import cli

import vstore
from vstore.storage import commits


class Killed(BaseException):
    """Like a signal, nothing catches it; test_faults.py sends real ones."""


class Archive(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.source, self.store = self.folder / "source", self.folder / "store"
        self.numbers = itertools.count(1)
        self.versions = {}
        self.built = {}
        self.tagged = {}
        self.has_leftovers = False

    def teardown(self):
        shutil.rmtree(self.folder)

    def write(self, day, steps, chunk):
        version = self.versions[day] = next(self.numbers)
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
        self.write(4, 4, 2)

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
        self.has_leftovers = True
        same(open_segments(self.store).RR, self.expected)

    @precondition(lambda self: self.versions != self.built)
    @rule(point=st.sampled_from(["scan", "write", "checkpoint"]), count=st.integers(1, 3))
    def kill(self, point, count):
        self.has_leftovers = True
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

    @precondition(lambda self: self.has_leftovers)
    @rule(tag=st.booleans())
    def expire(self, tag):
        self.has_leftovers = False
        if tag:
            name = f"tag{len(self.tagged)}"
            repo = icechunk.Repository.open(icechunk.local_filesystem_storage(str(self.store)))
            repo.create_tag(name, repo.lookup_branch("main"))
            self.tagged[name] = dict(self.built), self.expected
        cli("expire", self.store, "--older-than", "0s")
        for name, (built, expected) in self.tagged.items():
            self.assert_served(vstore.Reader(self.store, ref=name), built, expected)
        if self.versions == self.built:
            same(open_segments(self.store).RR, self.expected)

    @invariant()
    def a_reopened_reader_serves_the_last_build_or_refuses(self):
        self.assert_served(vstore.Reader(self.store), self.built, self.expected)

    def assert_served(self, reader, built, expected):
        same(reader.times, expected.time)
        for day, version in built.items():
            period = f"2010-01-{day + 1:02}", f"2010-01-{day + 1:02}T12"
            if self.versions.get(day) == version:
                same(reader.read(*period)["RR"], expected.sel(time=period[0]))
                continue
            try:
                copied = reader.read(*period)["RR"]
            except vstore.SourceError:
                continue
            same(copied, expected.sel(time=period[0]))


TestArchive = pytest.mark.timeout(900)(Archive.TestCase)
TestArchive.settings = settings(max_examples=20, stateful_step_count=15)
