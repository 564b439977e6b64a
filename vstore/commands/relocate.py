"""`vstore relocate`: point a store at a moved archive."""

from msgspec.structs import replace

from vstore.builder import workers as worker_pool
from vstore.builder.options import Options
from vstore.builder.state import commit_plan, load_built, plan_store
from vstore.commands.verify import current_fingerprints
from vstore.errors import BuildError, Problem, StoreError
from vstore.schema.values import Fingerprint
from vstore.storage import repository
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.sessions import require_repository


def relocate(store: Location, root: Location) -> tuple[str, int]:
    """Point the store at `root`. Returns the snapshot and the number of files checked."""
    with repository.translate_errors(store):
        require_repository(store)
        with exclusive(store), worker_pool.start_workers(None, "") as workers:
            state = load_built(store)
            records = [record for _, record in sorted(state.records.items())]
            if any(record.targets for record in records):
                raise StoreError(
                    f"{store} was built from Kerchunk references, so it has no digests to check "
                    "the moved files by. Build a new store from references that point at them."
                )
            indexed = [record.fingerprint for record in records]
            found = list(current_fingerprints(root, indexed, rehash=root != state.source))
            problems = [
                _not_the_same(root, fingerprint, now)
                for fingerprint, now in zip(indexed, found, strict=True)
                if now is None or now.digest != fingerprint.digest
            ]
            if problems:
                raise BuildError(problems)
            if (root, found) != (state.source, indexed):
                moved = [replace(r, fingerprint=now) for r, now in zip(records, found, strict=True)]
                options = Options.checked(state.options)
                plan, catalog = plan_store(state, root, moved, options, state.pattern, workers)
                if plan.problems:
                    raise BuildError(list(plan.problems))
                commit_plan(state, root, plan, catalog, moved, workers, f"Relocate to {root}")
    assert state.snapshot_id is not None
    return state.snapshot_id, len(records)


def _not_the_same(root: Location, indexed: Fingerprint, now: Fingerprint | None) -> Problem:
    return Problem(
        cause=f"Files {'differ' if now else 'are missing'} at the new place",
        file=indexed.path,
        found=f"other content in {root}" if now else f"not in {root}",
        way_out="Check NEW_SOURCE and copy these files again; update the store after relocating.",
    )
