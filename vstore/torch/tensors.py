"""From arrays to tensors that share their memory."""

import numpy as np
import torch

from vstore.errors import UsageError
from vstore.schema.values import Array

_SIGNED = {"uint16": "int32", "uint32": "int64"}


def as_tensor(name: str, values: Array) -> torch.Tensor:
    if values.dtype.kind not in "iufcb":
        raise UsageError(f"{name} holds {values.dtype}, which makes no tensor. Leave it out.")
    # PyTorch can do little with wide unsigned integers.
    values = values.astype(_SIGNED.get(values.dtype.name, values.dtype), copy=False)
    is_usable = values.flags.writeable and min(values.strides, default=0) >= 0
    return torch.from_numpy(values if is_usable else np.array(values, order="C"))
