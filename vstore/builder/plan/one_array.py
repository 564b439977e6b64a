"""Choosing the one array that holds all files of a variable."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.fit import (
    NO_TIME,
    Fit,
    bytes_to_copy,
    holds_exactly,
    keeps_stored_values,
    kinds_of,
    marks_missing,
    own_entry,
    packing_of,
    shares_of,
)
from vstore.builder.plan.pieces import Piece
from vstore.schema.catalog import ArrayEntry, Share
from vstore.schema.layout import Coding, native_layout, nullable
from vstore.schema.records import SMALL_STATIC_BYTES, VariableRecord

MOST_CANDIDATES = 6


def _can_copy(variable: VariableRecord, entry: ArrayEntry) -> bool:
    if keeps_stored_values(variable, entry):
        return marks_missing(entry) or not variable.coding.fills
    dtype = np.dtype(entry.layout.dtype)
    plain = dtype.kind == "f" and packing_of(entry.coding) == Coding()
    return plain and holds_exactly(dtype, variable.coding.decoded_dtype(variable.dtype))


def _may_collide(variable: VariableRecord, entry: ArrayEntry) -> bool:
    """Whether a real value of the file might equal the array's fill value."""
    safe = {*variable.coding.fills, variable.spare} if keeps_stored_values(variable, entry) else {}
    return any(fill not in safe for fill in entry.coding.fills)


def _candidates(kinds: Sequence[Piece], steps: int) -> Iterator[ArrayEntry]:
    """The layouts of the files that hold most steps, with and without a spare fill value."""
    for piece in kinds[:MOST_CANDIDATES]:
        entry = own_entry(piece, steps)
        yield entry
        if piece.variable.spare is not None:
            fills = (*entry.coding.fills, piece.variable.spare)
            yield replace(entry, coding=replace(entry.coding, fills=fills))


def _widest(kinds: Sequence[Piece], steps: int, has_holes: bool) -> ArrayEntry:
    """An array that holds the decoded values of every piece."""
    variables, form = [piece.variable for piece in kinds], kinds[0].form
    coding = Coding()
    # Files may differ only in which Gregorian calendar they name, and then it is "standard".
    if calendar := max(variable.coding.calendar or "" for variable in variables):
        lacking = has_holes or any(v.coding.fills or v.dtype[1] == "f" for v in variables)
        units = "microseconds since 1970-01-01 00:00:00"
        coding = Coding((NO_TIME,) if lacking else (), time_units=units, calendar=calendar)
        dtype = np.dtype("i8")
    else:
        dtype = np.result_type(*{v.coding.decoded_dtype(v.dtype) for v in variables})
        dtype = nullable(dtype) if has_holes else dtype
    layout = native_layout(dtype, form.dims, form.shape, form.time_axis)
    return ArrayEntry(layout, coding, steps, form.shape)


def leaves_holes(pieces: Sequence[Piece], steps: int) -> bool:
    form = pieces[0].form
    sizes = dict(zip(form.dims, form.shape, strict=True))
    joined = [span.dim for span in pieces[0].spans if span.dim in sizes]
    if not joined:
        return sum(piece.count for piece in pieces) < steps
    held = sum(p.count * math.prod(s.count for s in p.spans[: len(joined)]) for p in pieces)
    return held < steps * math.prod(sizes[dim] for dim in joined)


type Collides = Callable[[Sequence[Piece], ArrayEntry], bool]


def _commonest_first(kinds: dict[int, Piece], shares: Sequence[Share]) -> list[Piece]:
    """Ties go to the earlier kind, and a kind without a share comes last."""
    ranks = {share.kind: (-share.fields, at) for at, share in enumerate(shares)}
    return [kinds[kind] for kind in sorted(kinds, key=lambda kind: ranks.get(kind, (0, 0)))]


def as_one_array(
    pieces: Sequence[Piece],
    steps: int,
    collides: Collides | None,
    shares: Sequence[Share] | None = None,
) -> Fit:
    """The array that needs the fewest copies and changes no value.

    Without `collides`, fill values are assumed to be no real value of another file. `shares`
    are those of all the variable's files, if the pieces are only some of them.
    """
    has_holes, by_kind = leaves_holes(pieces, steps), kinds_of(pieces)
    if shares is None:
        shares = shares_of(pieces, steps) if len(by_kind) > 1 else ()
    kinds = _commonest_first(by_kind, shares)
    fits = []
    for entry in () if kinds[0].variable.is_text else _candidates(kinds, steps):
        if has_holes and not marks_missing(entry):
            continue
        if all(_can_copy(piece.variable, entry) for piece in kinds):
            fits.append(Fit(entry, pieces))
            if not fits[-1].misfits:
                return fits[-1]
    for fit in sorted(fits, key=lambda fit: bytes_to_copy(fit.entry, by_kind, shares)):
        # Chunks in a format of its own can be read, but not written.
        if fit.entry.layout.field_codec:
            continue
        risky = []
        if collides and any(_may_collide(piece.variable, fit.entry) for piece in kinds):
            risky = [piece for piece in fit.misfits if _may_collide(piece.variable, fit.entry)]
        if not (risky and collides and collides(risky, fit.entry)):
            return fit
    return Fit(_widest(kinds, steps, has_holes), pieces)


def is_unweighed(fit: Fit) -> bool:
    """Whether its array does not depend on how many steps are stored in each way."""
    kinds = list(kinds_of(fit.pieces).values())
    if any(piece.layout for piece in kinds):
        return len(kinds) == 1 and not fit.misfits
    if len(kinds) == 1:
        return (
            kinds[0].variable.is_small
            or np.dtype(kinds[0].variable.dtype).itemsize
            == np.dtype(fit.entry.layout.dtype).itemsize
        )
    # Small variables that no file's own coding can hold are decoded, whichever is the commonest.
    return all(p.variable.is_small and p.form == kinds[0].form for p in kinds) and (
        kinds[0].variable.is_text
        or not any(
            all(_can_copy(other.variable, entry) for other in kinds)
            for piece in kinds
            for entry in _candidates([piece], fit.entry.steps)
        )
    )


def without_time(pieces: Sequence[Piece], collides: Collides) -> Fit:
    """Small arrays are copied, because referencing them would only slow readers down."""
    piece = pieces[0]
    if math.prod(piece.form.shape) * np.dtype(piece.variable.dtype).itemsize <= SMALL_STATIC_BYTES:
        pieces = [replace(piece, layout=None) for piece in pieces]
    return as_one_array(pieces, 1, collides)
