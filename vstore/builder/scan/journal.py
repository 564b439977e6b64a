"""Scan results on disk as they arrive, so that a killed build does not scan them again."""

from contextlib import suppress
from typing import BinaryIO

import msgspec

from vstore.schema.records import FileRecord


class Journal:
    """Lines of JSON in the store's lock file. The first says which scan they belong to."""

    def __init__(self, file: BinaryIO, scan: int) -> None:
        self._file = file
        self._heading = f"vstore scan {scan:x}\n".encode()
        self.records: dict[str, FileRecord] = {}
        file.seek(0)
        content = file.read()
        self._started = content.startswith(self._heading)
        if not self._started:
            file.truncate(0)
            return
        # A kill may have torn the last line.
        file.truncate(content.rfind(b"\n") + 1)
        decoder = msgspec.json.Decoder(FileRecord)
        for line in content.split(b"\n")[1:-1]:
            with suppress(msgspec.MsgspecError):
                record = decoder.decode(line)
                self.records[record.path] = record

    def add(self, record: FileRecord) -> None:
        heading = b"" if self._started else self._heading
        self._file.write(heading + msgspec.json.encode(record) + b"\n")
        self._started = True
