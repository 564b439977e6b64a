"""`vstore verify`: are the source files the ones that were indexed?"""

from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from vstore.builder import discover, zarr_stores
from vstore.builder import workers as worker_pool
from vstore.builder.options import Options
from vstore.builder.state import StoreState, load_built
from vstore.commands.comparing import compare_files, count_evidence, describe_evidence
from vstore.commands.deep.audit import find_mismatches
from vstore.errors import Problem
from vstore.schema.records import FileRecord
from vstore.storage import repository
from vstore.storage.location import Location

_LISTED = 10
_HEADINGS = {
    "missing": "Missing",
    "changed": "Changed",
    "unproven": "Not shown to be the same: there is no hash, and no original",
    "touched": "Touched but identical",
    "new": "New",
    "mismatches": "Values that do not match",
}
_TOUCHED = "Readers hash them first, which is slow, and plain Icechunk may reject them."
_ADVICE = {
    "missing": "Restore them, or run `vstore relocate` if the archive has moved. "
    "`vstore build --prune` drops their steps.",
    "changed": "Restore them, or run `vstore build` to index them anew.",
    "touched": f"{_TOUCHED} Run `vstore build` to end that.",
    "new": "`vstore build` adds them.",
    "mismatches": "Build a new store.",
}


class Verdict(Struct, frozen=True):
    """`touched` files have their content, but other times, permissions or ETags.

    `compared` counts the unchanged files by what shows that they are. `advice` is by kind.
    """

    ok: bool
    files: int
    missing: list[str]
    changed: list[str]
    unproven: list[str]
    touched: list[str]
    new: list[str]
    mismatches: list[str]
    deep: bool
    compared: dict[str, int]
    advice: dict[str, str]

    def lines(self) -> list[str]:
        lines = []
        for kind, heading in _HEADINGS.items():
            if paths := getattr(self, kind):
                advice = self.advice.get(kind, "")
                lines.append(f"{heading} ({len(paths):,}). {advice}".rstrip())
                lines += (f"  {path}" for path in paths[:_LISTED])
            if len(paths) > _LISTED:
                lines.append("  ... --json lists them all")
        if self.compared:
            lines.append(describe_evidence(self.compared))
        if self.ok:
            what = "have their content" if self.touched else "are unchanged"
            values = ", and every value matches a direct read" if self.deep else ""
            lines.append(f"All indexed files ({self.files:,}) {what}{values}.")
        return lines


def verify(store: Location, ref: str, source_root: str | None, deep: bool) -> Verdict:
    with repository.translate_errors(store):
        state = load_built(store, ref)
    root = Location.parse(source_root, state.source) if source_root else state.source
    assert root is not None
    findings = compare_files(state, root, rehash=deep)
    missing, changed, unproven = (
        [finding.indexed.path for finding in findings if finding.outcome == outcome]
        for outcome in ("missing", "changed", "unproven")
    )
    is_there = len(missing) < len(findings) or not findings
    new = _new_files(state, root) if is_there else []
    if is_there:
        _compare_zarr_stores(state, root, missing, changed, new)
    unusable = {*missing, *changed, *unproven}
    touched = [f.indexed.path for f in findings if f.now and not f.now.looks_like(f.indexed)]
    mismatches = find_mismatches(state, root, unusable, set(touched)) if deep else []
    # A build helps neither an older snapshot nor a place that the store does not point at.
    can_build = ref == repository.MAIN and root == state.source
    advice = _ADVICE if can_build else {"touched": _TOUCHED}
    verdict = Verdict(
        ok=not (unusable or mismatches),
        files=len(findings),
        missing=missing,
        changed=changed,
        unproven=unproven,
        touched=touched,
        new=new,
        mismatches=mismatches,
        deep=deep,
        compared=count_evidence(findings),
        advice={},
    )
    return replace(verdict, advice={k: text for k, text in advice.items() if getattr(verdict, k)})


def _compare_zarr_stores(
    state: StoreState, root: Location, missing: list[str], changed: list[str], new: list[str]
) -> None:
    """Add what the referenced chunks do not show: other metadata, coordinates or chunks."""
    stores: dict[str, list[FileRecord]] = defaultdict(list)
    for record in state.records.values():
        if record.zarr:
            stores[record.fingerprint.path].append(record)
    if not stores:
        return
    parts = {path: [r.zarr for r in records if r.zarr] for path, records in stores.items()}
    cuts = {path: tuple(part.stop for part in own if part.dim) for path, own in parts.items()}
    with worker_pool.start_workers(None, "") as workers:
        options = Options.checked(state.options)
        for path, found in zarr_stores.outlines(root, sorted(stores), options, workers, cuts):
            name = str(root) if path == "." else path
            if isinstance(found, Problem):
                changed.append(f"{name}: {found.found}")
                continue
            records = stores[path]
            missing += sorted({*zarr_stores.lost_chunks(root, records, found)} - {*missing})
            indexed = {file.path for record in records for file in record.targets}
            new += sorted({file.path for job in found for file in job.targets} - indexed)
            now = {(job.part.start, job.part.stop): job.part.declared for job in found}
            if any(now.get((p.start, p.stop), p.declared) != p.declared for p in parts[path]):
                changed.append(f"{name}: its metadata or its coordinates")


def _new_files(state: StoreState, root: Location) -> list[str]:
    records = state.records.values()
    if any(record.is_references for record in records):
        return []
    options = Options.checked(state.options)
    return discover.new_files(root, state.pattern, options, state.store, records)
