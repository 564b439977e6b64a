"""The records that `vstore stats` writes. A field is one step, lead, member and level."""

from collections.abc import Iterator

from msgspec import Struct, field

from vstore.schema.values import Floats


class Column(Struct, frozen=True, array_like=True):
    """An array that is cut by rows into pages, each a `Floats` record in a slot of its own."""

    rows_per_page: int
    slots: tuple[int, ...]


class StatsBlock(Struct, frozen=True):
    """The summaries of some steps that follow each other, however files cut them."""

    start: int
    """The stamp of its first step in microseconds, which says where to look for its steps."""
    count: int
    signature: int
    """Of its steps' keys and levels. If they have changed, each step is looked up by its key."""
    total: Floats
    """The moments of each level that any of its steps holds."""
    columns: dict[str, Column]
    """`steps` has each step's key and number of fields, and `rounded` the amounts in a byte each.
    The others are those of `Summaries`."""

    @property
    def slots(self) -> Iterator[int]:
        return (slot for column in self.columns.values() for slot in column.slots)


class VariableStats(Struct, frozen=True):
    tile: int
    """The number of cells along each side of a tile."""
    blocks: tuple[StatsBlock, ...] = ()


class StatsIndex(Struct, frozen=True):
    """The record in the root slot of the statistics."""

    variables: dict[str, VariableStats] = {}
    """By path."""
    released: dict[int, tuple[int, Floats]] = field(default={}, name="blocks")
    """The slots and totals of the summaries of formats 1 and 2, which `stats.released` reads."""
    slots: dict[int, int] = {}
