"""Signatures of the source data of a variable's steps. Statistics are filed under them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from vstore.builder.plan.pieces import Piece, Span
from vstore.schema.catalog import STEPS_PER_ORIGIN, Variable
from vstore.schema.values import Array, signature


def origins_of(variable: Variable, pieces: Sequence[Piece]) -> Array:
    """Lines of start, count and signature. With `presence`, those of formats 1 and 2 follow."""
    dims, shape = variable.dims, variable.shape
    if variable.presence is None:
        plain = [line for piece in pieces for line in _lines(piece, dims)]
        return np.array(plain, np.int64).reshape(-1, 3)
    lines = []
    for (start, count), own in sorted(_by_steps(pieces).items()):
        sources = [((*_source(piece), piece.spans), _first(piece, start)) for piece in own]
        # The reader takes the shape out again, so the line is void once the array has grown.
        former = signature(dims, shape, count, sources) ^ signature(shape)
        lines.append(
            (start, count, _joint(own, start, count, dims, variable.presence.dims), former)
        )
    return np.array(lines, np.int64).reshape(-1, 4)


def _source(piece: Piece) -> tuple[object, ...]:
    """A file's content changes when a newer scan reads its chunks differently.

    It does not for a small variable, whose values are in its record.
    """
    variable = piece.variable
    decoding = (variable.coding, variable.values) if variable.is_small else ()
    return piece.file.content, variable.source, *decoding


def _first(piece: Piece, step: int) -> int:
    """The index in the piece's file of a step of the store."""
    return piece.first + step - piece.start


def _lines(piece: Piece, dims: tuple[str, ...]) -> list[tuple[int, int, int]]:
    # Spans along dimensions that only the file has say which of its fields is meant.
    origin = *_source(piece), dims, *piece.spans
    lines = []
    for start in range(piece.start, piece.stop, STEPS_PER_ORIGIN):
        count = min(STEPS_PER_ORIGIN, piece.stop - start)
        lines.append((start, count, signature(origin, _first(piece, start), count)))
    return lines


def _by_steps(pieces: Sequence[Piece]) -> dict[tuple[int, int], list[Piece]]:
    """The pieces of each series of steps that share them, by its start and count."""
    cuts = {piece.stop for piece in pieces}
    for piece in pieces:
        cuts.update(range(piece.start, piece.stop, STEPS_PER_ORIGIN))
    edges = sorted(cuts)
    number = {edge: at for at, edge in enumerate(edges)}
    series = defaultdict(list)
    for piece in pieces:
        for start, stop in pairwise(edges[number[piece.start] : number[piece.stop] + 1]):
            series[start, stop - start].append(piece)
    return series


def _joint(
    pieces: Sequence[Piece], start: int, count: int, dims: tuple[str, ...], joint: tuple[str, ...]
) -> int:
    """A signature that stays when other steps bring new leads, members or levels.

    Those move and cut the pieces, and may add a dimension. So a field is known only by its place
    in its file, and by its rank among the leads, members and levels that these steps hold.
    """
    inner = tuple(dim for dim in dims if dim not in joint)
    # Sets of indices are the bits of integers, so that the cost is by the piece, not by the field.
    held = dict.fromkeys(joint, 0)
    for piece in pieces:
        for span in piece.spans[: len(joint)]:
            held[span.dim] |= ((1 << span.count) - 1) << span.start
    varying = [dim for dim in joint if held[dim].bit_count() > 1]
    if not varying:
        (piece,) = pieces
        own = (Span(s.dim, s.first, 0, 1) for s in piece.spans if s.dim in piece.variable.dims)
        return signature((*_source(piece), inner, *own), _first(piece, start), count)
    ranks, sizes = defaultdict[tuple[int, str, int], int](int), Counter[int]()
    for piece in pieces:
        source = signature(_source(piece), _first(piece, start))
        sizes[source] += math.prod(span.count for span in piece.spans)
        for span in piece.spans:
            if span.dim in varying or span.dim in piece.variable.dims:
                rank = (held.get(span.dim, 0) & ((1 << span.start) - 1)).bit_count()
                ranks[source, span.dim, span.first - rank] |= ((1 << span.count) - 1) << rank
    places = sorted((*key, hex(bits)) for key, bits in ranks.items())
    return signature(inner, varying, count, places, sorted(sizes.items()))
