"""The notes that count files. Each page counts its own."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import replace

from vstore.errors import counted
from vstore.schema.catalog import Tally


def added_up(tallies: Iterable[Tally]) -> tuple[Tally, ...]:
    alike = defaultdict(list)
    for tally in sorted(tallies, key=attrgetter("path", "remark", "group")):
        alike[tally.remark, tally.group].append(tally)
    return tuple(
        replace(own[0], files=sum(t.files for t in own), steps=sum(t.steps for t in own))
        for own in alike.values()
    )


def as_notes(tallies: Iterable[Tally], on_overlap: str) -> list[str]:
    def note(tally: Tally) -> str:
        files = counted(tally.files, "file")
        if tally.remark:
            return f"Left out: {tally.remark} in {files}, such as {tally.path}."
        return (
            f"--on-overlap {on_overlap} dropped {counted(tally.steps, 'repeated step')} of "
            f"{files}, such as {tally.when} in {tally.path}."
        )

    return list(dict.fromkeys(map(note, added_up(tallies))))
