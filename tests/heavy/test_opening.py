"""Opening stores in fresh processes, and stores of many chunks."""

import icechunk
import pytest
from support.files import rain_file
from support.oracle import same, truth
from support.processes import python

import vstore


def test_manifests_are_split_along_time(source, store):
    for day in range(2):
        rain_file(source, day, shape=(30, 20), chunks=(1, 1, 1))
    snapshot_id = vstore.build(source, store).snapshot_id
    repo = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
    sizes = [manifest.num_chunk_refs for manifest in repo.list_manifest_files(snapshot_id)]
    assert sorted(sizes)[-4:] == [5400, 7800, 7800, 7800]
    same(vstore.Reader(store).read()["RR"], truth(source))


@pytest.mark.parametrize("chunks", [None, {}])
def test_opens_without_a_word(chunks, source, built):
    code = f"""
        import sys, vstore, xarray as xr
        for ds in (
            xr.open_zarr(vstore.open_store(sys.argv[1]), chunks={chunks}),
            vstore.open_dataset(sys.argv[1], chunks={chunks}),
        ):
            print(float(ds.RR.max()), ds.RR.chunks is None)
    """
    done = python(code, built)
    assert done.stderr == ""
    assert done.stdout == f"{float(truth(source).max())} {chunks is None}\n" * 2
