"""The states in formats/states, and the items on which the release 69aa170 saved them.

That release built the store and wrote states.json, with what followed each state. Neither is ever
rewritten.
"""

import json
from pathlib import Path

import pytest

import vstore

FOLDER = Path(__file__).parents[1] / "formats" / "states"
CROP = {"y": 3, "x": 4}
ITEMS = {
    "windows": lambda reader: reader.windows(3),
    "sliced windows": lambda reader: reader.windows("4h", "1h")[50:5:-2],
    "crops": lambda reader: reader.samples(2, 1, crop=CROP, crops_per_window=2, seed=5),
    "split crops": lambda reader: reader.samples(2, 1, crop=CROP).split("2010-01-02")[1],
    "sliced crops": lambda reader: reader.samples(2, 1, crop=CROP, crops_per_window=3)[7::4],
    "members": lambda reader: vstore.samples(
        {"input": reader.stream("rain"), "air": reader.stream("air", member="random")}, crop=CROP
    ),
    "weighted": lambda reader: reader.samples(2, 1, weight_by="rain", crops_per_window=2),
}


def released_items(name, cache_bytes=20_000):
    source = FOLDER / "source"
    return ITEMS[name](
        vstore.Reader(FOLDER / "store", "rain", source_root=source, cache_bytes=cache_bytes)
    )


def released_states(kind):
    cases = json.loads((FOLDER / "states.json").read_text())[kind]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["items"])


def first_cells(batches):
    """Each item's index and the first cell of each field, which tells its time and its place."""
    return [
        [
            int(index),
            *(int(batch[key][row].ravel()[0]) for key in ("rain", "input", "air") if key in batch),
        ]
        for batch in batches
        for row, index in enumerate(batch["index"])
    ]
