"""Records outlive the scanner that made them, so each names its version."""

import numpy as np
from msgspec.structs import replace

from vstore.schema.records import FileRecord, VariableRecord
from vstore.schema.values import signature

SCAN_VERSION = 2
"""Raise it with every change that gives some file another record: updates then scan anew."""


def has_same_bytes(before: FileRecord, now: FileRecord) -> bool:
    """Whether the two records are of one content, however the file was touched or packed."""
    digests = [(record.member or record.fingerprint).digest for record in (before, now)]
    return (
        digests[0] == digests[1] if all(digests) else before.fingerprint.looks_like(now.fingerprint)
    )


def succeeding(before: FileRecord, now: FileRecord) -> FileRecord:
    """The new record of a file, with a new revision if it reads the same bytes differently.

    References, copies and statistics are filed under a record's content, which includes the
    revision: they stay where the values are the same, and only there.
    """
    if not has_same_bytes(before, now):
        return now
    if _differs(before, now):
        return replace(now, revision=signature(before.revision, now.scan_version))
    return with_content_of(before, replace(now, revision=before.revision))


def with_content_of(before: FileRecord, now: FileRecord) -> FileRecord:
    """`now`, which has the same bytes and values, filed as before though it gained a digest."""
    # The content of references includes their targets, which may have changed.
    if now.targets or now.content == before.content:
        return now
    return replace(now, former_content=before.content)


def _differs(before: FileRecord, now: FileRecord) -> bool:
    earlier = _referenced(before)
    moved = now.member.offset - before.member.offset if now.member and before.member else 0
    return any(
        source in earlier and not _reads_alike(earlier[source], variable, moved)
        for source, variable in _referenced(now).items()
    )


def _referenced(record: FileRecord) -> dict[str, VariableRecord]:
    """Small variables are copied, and their copies filed under their coding or their values."""
    return {
        variable.source: variable
        for group in record.groups.values()
        for variable in group.variables.values()
        if not variable.is_small
    }


def _reads_alike(before: VariableRecord, now: VariableRecord, moved: int) -> bool:
    forms = [(v.dtype, v.dims, v.shape, v.time_axis, v.coding, v.layout) for v in (before, now)]
    if forms[0] != forms[1]:
        return False
    if before.table is None or now.table is None:
        return before.table is now.table
    expected = before.table.unpack()
    expected[expected[:, 0] >= 0, 1] += moved
    return np.array_equal(expected, now.table.unpack())
