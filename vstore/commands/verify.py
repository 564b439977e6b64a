"""`vstore verify`: are the source files the ones that were indexed?"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from vstore.builder import discover
from vstore.builder.options import Options
from vstore.builder.state import StoreState, load_built
from vstore.commands.audit import find_mismatches
from vstore.errors import MissingFileError
from vstore.processes.parallel import core_count
from vstore.processes.progress import tracked
from vstore.schema.values import Fingerprint
from vstore.storage import files, repository
from vstore.storage.location import Location

_LISTED = 10


class Verdict(Struct, frozen=True):
    """`touched` files have their content, but a new mtime, for which Icechunk rejects them."""

    ok: bool
    files: int
    missing: list[str]
    changed: list[str]
    touched: list[str]
    new: list[str]
    mismatches: list[str]
    deep: bool

    def __str__(self) -> str:
        lines = []
        for heading, paths in (
            ("Missing: restore them, or run `vstore build --prune`", self.missing),
            ("Changed: restore them, or run `vstore build` to index them anew", self.changed),
            ("Touched but identical: plain Icechunk needs a `vstore build`", self.touched),
            ("New: `vstore build` adds them", self.new),
            ("Values that do not match their file: build a new store", self.mismatches),
        ):
            if paths:
                lines += [f"{heading} ({len(paths):,})", *(f"  {p}" for p in paths[:_LISTED])]
                lines += ["  ... --json lists them all"] * (len(paths) > _LISTED)
        if self.ok:
            how = ", and every value matches a direct read" * self.deep
            lines.append(f"All indexed files ({self.files:,}) are unchanged{how}.")
        return "\n".join(lines)


def current_fingerprints(
    root: Location, indexed: Sequence[Fingerprint], rehash: bool
) -> Iterator[Fingerprint | None]:
    """Each file as it is now, hashed where its fingerprint cannot vouch for it; None if gone."""

    def look(fingerprint: Fingerprint) -> Fingerprint | None:
        try:
            now = files.fingerprint_of(root, fingerprint.path)
        except MissingFileError:
            return None
        if now.looks_like(fingerprint) and not (rehash and fingerprint.digest):
            return fingerprint
        comparable = now.size == fingerprint.size and fingerprint.digest
        return replace(now, digest=files.digest_of(root, now) if comparable else "other")

    with ThreadPoolExecutor(max(4, core_count())) as pool:
        yield from tracked(pool.map(look, indexed), len(indexed), "Checking files")


def verify(store: Location, ref: str, source_root: Location | None, deep: bool) -> Verdict:
    with repository.translate_errors(store):
        state = load_built(store, ref)
    root = source_root or state.source
    assert root is not None
    indexed = [
        fingerprint for _, record in sorted(state.records.items()) for fingerprint in record.files
    ]
    missing, changed, touched = [], [], []
    for fingerprint, now in zip(indexed, current_fingerprints(root, indexed, deep), strict=True):
        if now is None:
            missing.append(fingerprint.path)
        elif now.digest != fingerprint.digest:
            changed.append(fingerprint.path)
        elif (now.mtime_ns, now.etag) != (fingerprint.mtime_ns, fingerprint.etag):
            touched.append(fingerprint.path)
    new = _new_files(state, root) if len(missing) < len(indexed) else []
    mismatches = find_mismatches(state, root, {*missing, *changed}) if deep else []
    ok = not (missing or changed or mismatches)
    return Verdict(ok, len(indexed), missing, changed, touched, new, mismatches, deep)


def _new_files(state: StoreState, root: Location) -> list[str]:
    if any(record.targets for record in state.records.values()):
        return []
    selection, options = discover.Selection(root, state.pattern), Options.checked(state.options)
    listing = discover.discover(selection, options, state.store, state.records)
    return [
        fingerprint.path for fingerprint in listing.files if fingerprint.path not in state.records
    ]
