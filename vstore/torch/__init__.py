"""For PyTorch: a `Loader` of tensors, and two datasets for those who need a DataLoader."""

from vstore.errors import require_extra

require_extra("torch", "torch")

from vstore.torch.datasets import MapDataset, ShuffledDataset  # noqa: E402
from vstore.torch.loader import Loader  # noqa: E402

__all__ = ["Loader", "MapDataset", "ShuffledDataset"]
