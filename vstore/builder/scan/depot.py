"""Where a cluster's workers leave the records that they have scanned, until the build commits."""

import os
from collections import defaultdict
from collections.abc import Buffer, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from imagecodecs import zstd_decode, zstd_encode
from msgspec.structs import replace

from vstore.builder.scan.entries import Deposit, Entry
from vstore.errors import SourceError, StoreError, VstoreError, log
from vstore.schema.values import signature
from vstore.storage.listing import delete_files, files_in
from vstore.storage.location import Location
from vstore.storage.remote import objects
from vstore.storage.remote.limits import concurrently
from vstore.storage.remote.retries import wait_for_server

SCANS = "vstore.scans"


@dataclass(frozen=True)
class Depot:
    """A folder of the store, with a file for each batch of scans."""

    store: Location

    @property
    def _place(self) -> Location:
        return self.store.below(SCANS)

    def prepare(self) -> None:
        """Workers do not make the folder: on a disk of their own, their scans would be lost."""
        if self.store.is_local:
            os.makedirs(self._place.path, exist_ok=True)

    def deposit(self, entries: Sequence[Entry]) -> list[Entry]:
        """The entries, with their texts left here."""
        name, data, left = uuid4().hex, bytearray(), []
        for entry in entries:
            assert isinstance(entry.text, bytes)
            packed = zstd_encode(entry.text, level=1)
            left.append(replace(entry, text=Deposit(name, len(data), len(packed))))
            data += packed
        if not self.store.is_local:
            objects.put(self._place, name, bytes(data))
            return left
        try:
            Path(self._place.child(name)).write_bytes(data)
        except OSError as error:
            raise StoreError(
                f"A worker of the cluster cannot write to {self._place}: {error.strerror}. Every "
                "worker must be able to write to the store, under the same path."
            ) from None
        return left

    def texts(self, entries: Sequence[tuple[int, bytes | Deposit]]) -> list[bytes]:
        """The JSON of records, by the `content` and `text` of their entries."""
        ends = defaultdict[str, list[int]](list)
        for _, text in entries:
            if isinstance(text, Deposit):
                ends[text.name] += text.offset, text.offset + text.length
        ranges = [(name, min(own), max(own)) for name, own in ends.items()]
        texts = []
        try:
            parts = dict(zip(ends, self._read(ranges), strict=True)) if ranges else {}
            starts = {name: start for name, start, _ in ranges}
            for content, text in entries:
                if isinstance(text, Deposit):
                    own = memoryview(parts[text.name])[text.offset - starts[text.name] :]
                    texts.append(bytes(zstd_decode(own[: text.length])))
                    if signature(texts[-1]) != content:
                        raise RuntimeError("a record has changed")
                else:
                    texts.append(text)
        except (OSError, RuntimeError, SourceError):
            raise StoreError(
                f"Scans in {self._place} are damaged or gone. Delete that folder, if it is there, "
                "and run this again."
            ) from None
        return texts

    def _read(self, ranges: Sequence[tuple[str, int, int]]) -> list[Buffer]:
        if not self.store.is_local:
            requests = concurrently(lambda own: objects.get(self._place, *own), ranges)
            return [data for _, data in wait_for_server(requests)]
        parts: list[Buffer] = []
        for name, start, stop in ranges:
            with open(self._place.child(name), "rb") as file:
                parts.append(os.pread(file.fileno(), stop - start, start))
        return parts

    def sizes(self) -> dict[str, int]:
        """Of its files, by name."""
        return {file.name: file.size for file in files_in(self._place)}

    def tidy(self) -> None:
        """Remove the folder if it is empty."""
        if self.store.is_local:
            with suppress(OSError):
                os.rmdir(self._place.path)

    def clear(self) -> None:
        """The build has committed by now, and must not seem to have failed."""
        try:
            delete_files(self._place, files_in(self._place))
        except (OSError, VstoreError) as error:
            log.warning("The scans in %s are no longer needed, but remain: %s", self._place, error)
        self.tidy()
