"""Objects in a bucket."""

import builtins
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import batched

from vstore.errors import AccessError, SourceError
from vstore.processes.forks import read_safely
from vstore.schema.values import Fingerprint
from vstore.storage.buckets import objects
from vstore.storage.files.source import MERGED_BYTES, ByteSource, Range, Wanted, merge_ranges

_DOWNLOADS = 4


class BucketSource(ByteSource):
    is_remote = True

    def read_ranges(self, wanted: Wanted) -> builtins.list[memoryview]:
        parts: list[memoryview] = []
        by_file: dict[Fingerprint, dict[int, Range]] = defaultdict(dict)
        for file, ranges in wanted:
            by_file[file] |= {at: span for at, span in enumerate(ranges, len(parts)) if span[1]}
            parts += [memoryview(b"")] * len(ranges)
        requests = []
        for file, spans in by_file.items():
            places = [*spans]
            for start, end, members in merge_ranges([*spans.values()]):
                requests.append((file, start, end, [places[member] for member in members]))
        asked = [(file.path, start, end) for file, start, end, _ in requests]
        answers = read_safely(objects.get_spans, self.root, asked) if asked else []
        for (file, start, end, places), (now, answer) in zip(requests, answers, strict=True):
            self.require_unchanged(file, now)
            data, spans = memoryview(answer), by_file[file]
            if len(data) != end - start:
                raise self._ends_early(file)
            for place in places:
                offset, length = spans[place]
                parts[place] = data[offset - start : offset - start + length]
        return parts

    def stat(self, path: str) -> Fingerprint:
        return read_safely(objects.head, self.root, path)

    def is_file(self, path: str) -> bool:
        try:
            return bool(self.stat(path))
        except (SourceError, AccessError):
            # A bucket may answer so for a key that is only a prefix. The listing decides.
            return False

    def list(self, enter: Callable[[str], bool] = lambda _: True) -> Iterator[Fingerprint]:
        return objects.list_objects(self.root)

    def blocks(self, file: Fingerprint) -> Iterator[memoryview]:
        # In parts, so that a broken connection costs one part and not the file.
        starts = range(0, file.size, MERGED_BYTES)
        spans = [(file.path, at, min(at + MERGED_BYTES, file.size)) for at in starts]
        for batch in batched(spans, _DOWNLOADS):
            for now, data in read_safely(objects.get_spans, self.root, batch):
                self.require_untouched(file, now)
                yield memoryview(data)
