"""The plain files in one folder of a store, on a disk or in a bucket."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from vstore.storage.location import Location
from vstore.storage.remote import objects


class StoredFile(NamedTuple):
    name: str
    size: int
    modified: datetime


def files_in(folder: Location) -> list[StoredFile]:
    if not folder.is_local:
        prefix = folder.child("")
        return [
            StoredFile(meta["path"].removeprefix(prefix), meta["size"], meta["last_modified"])
            for meta in objects.list_metadata(folder)
        ]
    if not os.path.isdir(folder.path):
        return []
    return [
        StoredFile(own.name, own.stat().st_size, datetime.fromtimestamp(own.stat().st_mtime, UTC))
        for own in os.scandir(folder.path)
    ]


def delete_files(folder: Location, files: Sequence[StoredFile]) -> int:
    """Returns their bytes."""
    if folder.is_local:
        for file in files:
            os.unlink(folder.child(file.name))
    elif files:
        objects.delete(folder, [file.name for file in files])
    return sum(file.size for file in files)
