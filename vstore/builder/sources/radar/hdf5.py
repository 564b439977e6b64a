"""What ODIM and KNMI files share: HDF5 attributes in many forms, names and images."""

import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np

from vstore.builder.sources.radar.grids import MAX_CELLS
from vstore.schema.records import unreadable
from vstore.schema.values import Attrs, decode_text


class RefusedFieldError(Exception):
    """One field cannot be read exactly. The others of its file may be."""


def attributes(group: Any, path: str = ".") -> Attrs:
    """Those of a subgroup, if it exists, as numbers and texts. Many are arrays of one item."""
    # `group.get` would take a damaged subgroup for one that is absent.
    if path not in group:
        return {}
    return {_text(name): _plain(stored) for name, stored in group[path].attrs.items()}


def _text(value: object) -> str:
    text = decode_text(value) if isinstance(value, bytes) else str(value)
    return text.partition("\0")[0].strip()


def _plain(stored: Any) -> float | str:
    items = np.ravel(stored).tolist()
    value = items[0] if len(items) == 1 else items
    return value if isinstance(value, int | float) else _text(value)


def require_spelled(attrs: Attrs, optional: Iterable[str]) -> None:
    """An attribute with a damaged name must not pass for one that the producer left out."""
    for wanted in set(optional) - attrs.keys():
        for name in attrs:
            is_misspelled = len(name) == len(wanted) and sum(map(operator.ne, name, wanted)) == 1
            if is_misspelled or wanted.startswith(name):
                raise unreadable(f"damaged: it has the attribute {name!r}, but no {wanted}")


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
