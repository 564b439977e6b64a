"""Fitting a variable into several arrays along time, so that unlike files need not be copied."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from vstore.builder.plan.fit import Fit, codes_alike, marks_missing, own_entry
from vstore.builder.plan.one_array import Collides, as_one_array
from vstore.builder.plan.pieces import Piece
from vstore.schema.catalog import ArrayEntry

type _Part = tuple[ArrayEntry, list[Piece]]
"""Pieces that must share an array, and that array from their first step to their last."""


def _from_zero(pieces: Sequence[Piece]) -> list[Piece]:
    return [replace(piece, start=piece.start - pieces[0].start) for piece in pieces]


def _alone(pieces: Sequence[Piece]) -> Iterator[_Part]:
    """Each piece from a chunk's start on; steps before that are split off to be copied."""
    for piece in pieces:
        head = -piece.first % piece.layout.time_chunk if piece.layout else 0
        if piece.layout and piece.layout.field_codec and piece.variable.obstructed_share:
            head = piece.count
        parts = [replace(piece.part(piece.start, piece.start + head), layout=None)] if head else []
        if head < piece.count:
            parts.append(piece.part(piece.start + head, piece.stop))
        for part in parts:
            yield own_entry(part, part.count), [part]


def _by_steps(pieces: Sequence[Piece], collides: Collides | None) -> Iterator[_Part]:
    """The leads, members and levels of the same steps share an array, at the cost of copies."""
    groups: list[list[Piece]] = []
    stops: list[int] = []
    for piece in pieces:
        if not groups or piece.start >= stops[-1]:
            groups.append([])
            stops.append(0)
        groups[-1].append(piece)
        stops[-1] = max(stops[-1], piece.stop)
    for group, stop in zip(groups, stops, strict=True):
        yield as_one_array(_from_zero(group), stop - group[0].start, collides).entry, group


def _continues(segment: _Part, part: _Part) -> bool:
    (entry, held), (own, pieces) = segment, part
    if own.layout != entry.layout or (held[0].layout is None) != (pieces[0].layout is None):
        return False
    if own.coding != entry.coding and not (
        len(pieces) == 1 and not pieces[0].spans and codes_alike(pieces[0].variable, entry.coding)
    ):
        return False
    chunk = entry.layout.time_chunk if held[0].layout else 1
    offset = pieces[0].start - held[0].start
    on_grid = not (entry.steps % chunk or offset % chunk)
    return on_grid and (offset == entry.steps or marks_missing(entry))


def as_segments(pieces: Sequence[Piece], collides: Collides | None) -> list[Fit]:
    """One array for each series of like files."""
    is_joined = any(span.dim in pieces[0].form.dims for span in pieces[0].spans)
    segments: list[_Part] = []
    for part in _by_steps(pieces, collides) if is_joined else _alone(pieces):
        if segments and _continues(segments[-1], part):
            entry, held = segments[-1]
            steps = part[1][0].start - held[0].start + part[0].steps
            held += part[1]
            segments[-1] = replace(entry, steps=steps), held
        else:
            segments.append(part)
    return [Fit(entry, _from_zero(held), held[0].start) for entry, held in segments]
