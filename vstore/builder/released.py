"""What a build takes over from the records of earlier releases."""

import json
from collections.abc import Iterable, Mapping

from vstore.builder.plan.grib.census import grib_variables
from vstore.builder.scan.versions import has_same_bytes
from vstore.builder.sources.grib.names import Identity
from vstore.schema.catalog import GribNaming
from vstore.schema.records import FileRecord, VariableRecord


def inherited_namings(
    stored: Mapping[str, FileRecord], records: Iterable[FileRecord]
) -> dict[int, GribNaming]:
    """The names that format 2 gave to GRIB codes, which it did not record.

    They are found through the files that were scanned again, perhaps with another ecCodes.
    """
    namings: dict[int, GribNaming] = {}
    for record in records:
        before = stored.get(record.path)
        if before is None or before is record or before.scan_version > 1:
            continue
        fields = [v for v in grib_variables(record).values() if v.grib]
        is_known = all(v.grib and v.grib.keys[0] in namings for v in fields)
        if is_known or not has_same_bytes(before, record):
            continue
        owners = {end: v for v in grib_variables(before).values() for end in _ends(v)}
        for variable in fields:
            earlier = {owners[end].attrs for end in _ends(variable) if end in owners}
            if len(found := set(map(_naming, earlier))) == 1 and variable.grib:
                namings |= dict.fromkeys(variable.grib.keys, found.pop())
    return namings


def _ends(variable: VariableRecord) -> list[int]:
    """Where each of its fields ends in its file."""
    assert variable.table is not None
    lines = variable.table.unpack()
    return list(lines[lines[:, 0] >= 0, 1:].sum(axis=1).tolist())


def _naming(text: str) -> GribNaming:
    attrs = json.loads(text)
    identity = Identity.from_attributes(attrs)
    return GribNaming(*identity[:3], identity.parameter, attrs.get("units", ""))
