"""The xarray engine "vstore". xarray imports it to list engines, so the rest loads later."""

import os
from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint


class VstoreBackend(BackendEntrypoint):
    description = "Open vstore stores lazily, with segments joined along time"
    supports_groups = True

    def open_dataset(  # type: ignore[override]
        self,
        filename_or_obj: str | os.PathLike[str],
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        ref: str = "main",
        source_root: str | os.PathLike[str] | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        decode_timedelta: Any = None,
        decode_coords: Any = True,
        concat_characters: Any = True,
        use_cftime: Any = None,
    ) -> xr.Dataset:
        from vstore.read.dataset import open_group
        from vstore.storage.snapshot import Snapshot

        snapshot = Snapshot.open(filename_or_obj, ref, source_root)
        return open_group(
            snapshot,
            snapshot.catalog.group_path(group),
            drop_variables=drop_variables,
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            decode_timedelta=decode_timedelta,
            decode_coords=decode_coords,
            concat_characters=concat_characters,
            use_cftime=use_cftime,
        )

    def open_groups_as_dict(  # type: ignore[override]
        self,
        filename_or_obj: str | os.PathLike[str],
        *,
        group: str | None = None,
        ref: str = "main",
        source_root: str | os.PathLike[str] | None = None,
        **decoding: Any,
    ) -> dict[str, xr.Dataset]:
        from vstore.read.dataset import open_group
        from vstore.schema.values import lineage
        from vstore.storage.snapshot import Snapshot

        snapshot = Snapshot.open(filename_or_obj, ref, source_root)
        top = snapshot.catalog.group_path(group)
        return {
            "/" + path.removeprefix(top).strip("/"): open_group(snapshot, path, **decoding)
            for path in snapshot.catalog.groups
            if top in lineage(path)
        }

    def open_datatree(  # type: ignore[override]
        self, filename_or_obj: str | os.PathLike[str], **keywords: Any
    ) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **keywords))
