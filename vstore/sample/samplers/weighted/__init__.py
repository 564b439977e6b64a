"""The sampler for `min_valid` and `weight_by`, which goes by the summaries of `vstore stats`."""

from vstore.sample.samplers.weighted.sampler import Weighted
from vstore.sample.samplers.weighted.weights import CropWeights

__all__ = ["CropWeights", "Weighted"]
