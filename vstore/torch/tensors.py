"""From arrays to tensors that share their memory."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from vstore.errors import UsageError
from vstore.read.archive import Archive
from vstore.sample.items import Items
from vstore.sample.loading.batches import KeyPath, mapped, without_mask
from vstore.schema.values import Array

_SIGNED = {"uint16": "int32", "uint32": "int64"}


def as_tensor(name: str, values: Array) -> torch.Tensor:
    if values.dtype.kind not in "iufcb":
        raise UsageError(f"{name} holds {values.dtype}, which makes no tensor. Leave it out.")
    values = without_mask(name, values)
    # PyTorch can do little with wide unsigned integers.
    values = values.astype(_SIGNED.get(values.dtype.name, values.dtype), copy=False)
    is_usable = values.flags.writeable and min(values.strides, default=0) >= 0
    return torch.from_numpy(values if is_usable else np.array(values, order="C"))


def read_tensors(
    items: Items[Any], indices: Array, epoch: int, uncached: Collection[Archive] = ()
) -> Iterator[Any]:
    """Read some items at once, and give them one by one with their labels, as tensors."""

    def convert(path: KeyPath, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray)
        return as_tensor(".".join(map(str, path)), value) if is_array else value

    rows = items._labelled_rows(indices, items._read(indices, epoch, uncached))
    return (mapped(convert, item) for item in rows)
