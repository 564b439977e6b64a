"""Writing Zarr keys into a plain folder."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Folder:
    path: str

    def get(self, key: str) -> bytes | None:
        try:
            return Path(self.path, key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def set(self, values: dict[str, bytes | None]) -> None:
        """Write keys in order, each whole or not at all; None deletes one."""
        for key, value in values.items():
            file = Path(self.path, key)
            if value is None:
                file.unlink(missing_ok=True)
                continue
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished = file.with_name(f".{file.name}.{os.getpid()}")
            unfinished.write_bytes(value)
            unfinished.replace(file)
