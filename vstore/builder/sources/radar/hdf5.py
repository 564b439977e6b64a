"""What ODIM and KNMI files share: HDF5 attributes in many forms, and checked chunk references."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from vstore.builder.sources.netcdf import references
from vstore.builder.sources.radar.grids import MAX_CELLS
from vstore.builder.sources.view import View
from vstore.schema.layout import Coding, Layout
from vstore.schema.records import unreadable
from vstore.schema.values import Array, Attrs, decode_text


class RefusedFieldError(Exception):
    """One field cannot be read exactly. The others of its file may be."""


def attributes(group: Any, path: str = ".") -> Attrs:
    """The single texts and numbers of a subgroup, if it exists. Many are arrays of one item."""
    owner = group.get(path)
    found: Attrs = {}
    for name, stored in owner.attrs.items() if owner is not None else ():
        items = np.ravel(stored).tolist()
        if len(items) == 1 and isinstance(items[0], bytes | str):
            text = decode_text(items[0]) if isinstance(items[0], bytes) else items[0]
            found[name] = text.partition("\0")[0].strip()
        elif len(items) == 1 and isinstance(items[0], int | float):
            found[name] = items[0]
    return found


def number(attrs: Attrs, name: str) -> float:
    try:
        return float(attrs[name])
    except KeyError:
        raise unreadable(f"damaged: it lacks the attribute {name}") from None
    except ValueError:
        raise unreadable(f"damaged: its {name} is {attrs[name]!r}, not a number") from None


def numbered(group: Any, stem: str) -> list[Any]:
    """The members `stem1`, `stem2` and so on, by number."""
    names = [name for name in group if re.fullmatch(rf"{stem}[0-9]+", str(name))]
    return [group[name] for name in sorted(names, key=lambda name: int(name[len(stem) :]))]


def unique_names(choices: Sequence[Sequence[str]]) -> list[str]:
    """For each field, the first of its possible names that no other field could take."""
    plain = [[re.sub(r"[\W_]+", "_", name).strip("_") for name in names] for names in choices]
    counts = Counter(name for names in plain for name in set(names))
    counts.update(["", "time", "y", "x", "lat", "lon", "crs"] * 2)
    return [next((name for name in names if counts[name] == 1), names[-1]) for names in plain]


def image(group: Any, name: str) -> Any:
    """The dataset of this name, which must be rows and columns of numbers."""
    dataset = group.get(name)
    if not isinstance(dataset, h5py.Dataset):
        raise RefusedFieldError(f"{group.name} has no {name}")
    if dataset.ndim != 2 or dataset.dtype.kind not in "iuf" or not 0 < dataset.size <= MAX_CELLS:
        raise RefusedFieldError(f"no image: it has the shape {dataset.shape} of {dataset.dtype}")
    if dataset.is_virtual or dataset.external:
        raise RefusedFieldError("its data is in other files")
    return dataset


def code(value: float, dtype: np.dtype[Any]) -> float | None:
    """The stored number that a code such as `nodata` names, or None if no cell can hold it."""
    if not math.isfinite(value) or (dtype.kind != "f" and value != int(value)):
        return value if dtype.kind == "f" and math.isinf(value) else None
    if dtype.kind == "f":
        return dtype.type(value).item() if abs(value) <= float(np.finfo(dtype).max) else None
    if dtype.kind == "u" and value < 0:
        value += 256**dtype.itemsize  # Some producers write 255 as -1.
    return int(value) if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max else None


def linear_coding(gain: float, offset: float, missing: Sequence[float | None]) -> Coding:
    if not gain or not math.isfinite(gain + offset):
        raise RefusedFieldError(f"its gain is {gain} and its offset {offset}")
    codes = sorted({code for code in missing if code is not None}, key=abs, reverse=True)
    coding = Coding(tuple(str(code) if math.isinf(code) else code for code in codes))
    if (gain, offset) == (1, 0):
        return coding
    return Coding(coding.fills, scale=gain, offset=offset, unpacked="float64")


def locate(view: View, dataset: Any) -> tuple[Layout, Array] | None:
    """An image's layout and each chunk's offset and length; None if it has to be copied."""
    chunks = references.of_dataset(view, dataset)
    if dataset.file.userblock_size or chunks.table is None or (chunks.table[..., 0] < 0).any():
        return None
    layout = Layout(dataset.dtype.str, ("y", "x"), chunks.shape, None, 1, codecs=chunks.codecs)
    return layout, chunks.table[..., 1:]


def reasons(refused: dict[str, str]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in refused.items())
