"""The node that makes each frame from several stored fields."""

from functools import partial

import numpy as np

from vstore.sample.sources.base import Plan, Query, Source, blocks
from vstore.sample.sources.stored import Stored
from vstore.schema.values import Array


class Reduce(Source):
    """Sums, means, maxima and differences. The query says which fields, and with what weights."""

    def __init__(self, stored: Stored, method: str) -> None:
        self.children, self.channel_count, self.dtype = [stored], stored.channel_count, stored.dtype
        self._stored, self._method = stored, method

    def plan(self, query: Query) -> Plan:
        frames = query.frames[self._stored]
        # The padding repeats the first term, which changes no maximum and has no weight.
        fields = np.where(frames.fields < 0, frames.fields[..., :1], frames.fields)
        # Frames of one box, in one item or in several, read the fields that they share once.
        members = np.zeros(len(fields), np.int64) if query.members is None else query.members
        boxes, box_of_item = np.unique(
            np.column_stack([members, query.corners]), axis=0, return_inverse=True
        )
        count = int(fields.max()) + 1
        keys, places = np.unique(
            box_of_item.reshape(-1, 1, 1) * count + fields, return_inverse=True
        )
        boxes = boxes[keys // count]
        plan = self._stored.plan_fields(keys % count, boxes[:, 0], boxes[:, 1:], query.sizes)
        combine = partial(self._combine, places.reshape(fields.shape), frames.weights)
        return plan.then(combine, (len(keys), self.channel_count, *query.sizes), self.dtype)

    def _combine(self, places: Array, weights: Array, values: Array, out: Array) -> None:
        """Terms are taken one by one, so that rounding does not depend on the batch."""
        totals = weights.cumsum(axis=-1)[..., -1].astype(values.dtype)
        weights = weights.astype(values.dtype)
        is_weighted = (weights != 1).any(axis=(0, 1)).tolist()
        for index in blocks(out.shape):
            block, frames, cells = out[index], index[:2], index[2:]
            result = block if block.dtype == values.dtype else np.empty(block.shape, values.dtype)
            per_frame = (..., *[None] * (block.ndim - totals[frames].ndim))
            own_places, own_weights = (np.moveaxis(a[frames], -1, 0) for a in (places, weights))
            for number, (place, weight) in enumerate(zip(own_places, own_weights, strict=True)):
                term, counts = values[place, *cells], True
                if is_weighted[number] and self._method != "max":
                    with np.errstate(invalid="ignore"):
                        term, counts = term * weight[per_frame], weight[per_frame] != 0
                if not number:
                    result[...] = term
                elif self._method == "max":
                    np.maximum(result, term, out=result)
                else:
                    np.add(result, term, out=result, where=counts)
            if self._method == "mean":
                result /= totals[frames][per_frame]
            if result is not block:
                block[...] = result
