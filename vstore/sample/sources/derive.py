"""The node that computes channels from others."""

from collections.abc import Mapping

import numpy as np

from vstore.sample.sources.base import Plan, Query, Source, Stack, blocks
from vstore.sample.sources.formula import Formula
from vstore.schema.values import Array


class Derive(Source):
    """Each operand has one channel, or as many as the result."""

    def __init__(self, formula: Formula, operands: Mapping[str, Source]) -> None:
        self.formula, self._operands = formula, operands
        self._inputs = Stack(list(operands.values()))
        self.children, self.dtype = [self._inputs], self._inputs.dtype
        self.channel_count = max(operand.channel_count for operand in operands.values())

    def plan(self, query: Query) -> Plan:
        return self._inputs.plan(query).then(self._evaluate, self._inputs.shape(query), self.dtype)

    def _evaluate(self, values: Array, out: Array) -> None:
        ends = np.cumsum([operand.channel_count for operand in self._operands.values()])
        parts = (np.broadcast_to(part, out.shape) for part in np.split(values, ends[:-1], axis=2))
        operands = dict(zip(self._operands, parts, strict=True))
        for index in blocks(out.shape):
            out[index] = self.formula({name: part[index] for name, part in operands.items()})
