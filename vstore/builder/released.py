"""Reading the scan records of formats 1 and 2, and what a build takes over from them."""

import json
from collections.abc import Iterator

from msgspec import field

from vstore.builder.plan.grib.census import grib_variables
from vstore.builder.record_pages import ReadSlots, decoded_page
from vstore.builder.scan.sharing import EncodedRecord, RecordPool
from vstore.builder.scan.versions import has_same_bytes
from vstore.builder.sources.grib.names import Identity
from vstore.schema.catalog import Catalog, GribNaming
from vstore.schema.records import FileRecord, VariableRecord
from vstore.schema.values import Fingerprint


class _ReleasedRecord(EncodedRecord, frozen=True, gc=False):
    fingerprint: Fingerprint = field(name="stamp")
    scan_version: int = 0
    """The first scanner left it out."""


def released_records(catalog: Catalog, read: ReadSlots) -> Iterator[FileRecord]:
    """Those formats keep them in batches by path. The next build moves them into pages."""
    pool = RecordPool()
    for slot in catalog.scan_slots:
        yield from decoded_page(read([slot])[0], pool, list[_ReleasedRecord])


def inherit_namings(namings: dict[int, GribNaming], before: FileRecord, record: FileRecord) -> None:
    """Add the names that format 2 gave to GRIB codes, which it did not record.

    They are found through a file that was scanned again, perhaps with another ecCodes.
    """
    if before.scan_version > 1:
        return
    fields = [v for v in grib_variables(record).values() if v.grib]
    is_known = all(v.grib and v.grib.keys[0] in namings for v in fields)
    if is_known or not has_same_bytes(before, record):
        return
    owners = {end: v for v in grib_variables(before).values() for end in _ends(v)}
    for variable in fields:
        earlier = {owners[end].attrs for end in _ends(variable) if end in owners}
        if len(found := set(map(_naming, earlier))) == 1 and variable.grib:
            naming = found.pop()
            if variable.grib.edition == 1 and _naming(variable.attrs).step_type == "accum":
                # Format 2 took ECMWF's totals for the instants that their headers call them.
                naming = naming._replace(step_type="accum")
            namings |= dict.fromkeys(variable.grib.keys, naming)


def _ends(variable: VariableRecord) -> list[int]:
    """Where each of its fields ends in its file."""
    assert variable.table is not None
    lines = variable.table.unpack()
    return list(lines[lines[:, 0] >= 0, 1:].sum(axis=1).tolist())


def _naming(text: str) -> GribNaming:
    attrs = json.loads(text)
    identity = Identity.from_attributes(attrs)
    return GribNaming(*identity[:3], identity.parameter, attrs.get("units", ""))
