"""How far an epoch can be shuffled while overlapping items still share decoded chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from vstore.read.archive import Archive
from vstore.schema.values import Array

type Mixing = Literal["cache", "full"]


@dataclass(frozen=True)
class Footprint:
    """How items move through some variables, in steps of their archive."""

    archive: Archive
    names: Sequence[str]
    spans: Mapping[str, tuple[int, int]]
    """The whole region, within which crops may lie."""
    advance: float
    """The typical distance from one window to the next, however many items each has."""
    length: float
    """From the first step that an item reads to its last, both included."""


@dataclass(frozen=True)
class Locality:
    """Which items read the same chunks."""

    footprints: Sequence[Footprint]
    """One for each box of variables along time. A concatenation lists those of all its parts."""
    windows: Array | None = None
    """An integer for each item, equal for the crops of one window and rising with time.

    The items need not be sorted by it, and each part of a concatenation has a range of its own.
    None means that each item is a window of its own and that they are in order.
    """
    whole_windows: bool = False
    """Whether an unshuffled epoch gives all items of a window to one rank, as tiles need."""
