"""Names for GRIB variables: cfgrib's, made longer only where two would be the same.

A parser can name a file's variables apart, but files of one archive hold different sets. So the
same rule is applied again to the records of all files before they are planned.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from vstore.schema.records import FileRecord, VariableRecord
from vstore.schema.values import Attrs

CODEC = "vstore.grib"
GRID_NAMES = ("latitude", "longitude", "y", "x", "values")

_RESERVED = {*GRID_NAMES, "time", "step", "valid_time", "number"}
_ATTRIBUTES = ("quantity", "typeOfLevel", "stepType", "variant", "paramId", "grid")
_PLAIN = (("isobaricInhPa", "hybrid", "surface"), ("instant",), ("",), (), ("",))
"""For each aspect but the quantity, the values that add nothing to a name, best first."""


class Identity(NamedTuple):
    """What the fields of one variable share."""

    quantity: str
    level_type: str
    step_type: str
    variant: str
    parameter: str
    grid: str

    def attributes(self) -> Attrs:
        attrs: Attrs = {f"GRIB_{key}": part for key, part in zip(_ATTRIBUTES, self, strict=True)}
        attrs["GRIB_paramId"] = int(self.parameter)
        return {key: value for key, value in attrs.items() if value != ""}

    def longer_names(self) -> tuple[str, ...]:
        """Every name but the bare quantity that it may get among other variables."""
        *aspects, grid = self[1:]
        choices = [*(("", part) for part in aspects), ("", grid.partition("_")[0], grid)]
        names = (_joined(self.quantity, *parts) for parts in itertools.product(*choices))
        return tuple(dict.fromkeys(name for name in names if name != self.quantity))


def _joined(*parts: str) -> str:
    return "_".join(filter(None, parts))


def grid_suffixes(labels: Iterable[str]) -> dict[str, str]:
    """By label: nothing for the only grid, else its shape, and its hash where shapes agree."""
    shapes = {label: label.partition("_")[0] for label in labels if label}
    if len(shapes) == 1:
        return dict.fromkeys(shapes, "")
    counts = Counter(shapes.values())
    return {label: label if counts[shape] > 1 else shape for label, shape in shapes.items()}


def with_suffix(name: str, suffix: str) -> str:
    return _joined(name, suffix)


def shortest_names(identities: Collection[Identity]) -> dict[Identity, str]:
    """Aspect by aspect, variables that still share a name add that in which they differ."""
    reserved = _RESERVED | {identity.level_type for identity in identities}
    suffixes = grid_suffixes(identity.grid for identity in identities)
    names = {i: f"{i.quantity}_field" if i.quantity in reserved else i.quantity for i in identities}
    for aspect, plain in enumerate(_PLAIN, start=1):
        values = defaultdict(set)
        for identity, name in names.items():
            values[name].add(identity[aspect])
        for identity, name in names.items():
            value = identity[aspect]
            best = next((other for other in plain if other in values[name]), None)
            if len(values[name]) > 1 and value != best:
                names[identity] = _joined(name, suffixes.get(value, value))
    return names


@lru_cache(maxsize=1 << 12)
def _identity(attrs: str) -> Identity:
    found = json.loads(attrs)
    return Identity(*(str(found.get(f"GRIB_{key}", "")) for key in _ATTRIBUTES))


def _identities(record: FileRecord) -> dict[str, Identity]:
    variables = record.groups[""].variables if "" in record.groups else {}
    return {
        name: _identity(variable.attrs)
        for name, variable in variables.items()
        if variable.layout and (codec := variable.layout.field_codec) and codec.name == CODEC
    }


def _on_usual_grids(files: list[dict[str, Identity]]) -> list[dict[str, Identity]]:
    """A variable that changes its grid between files is still one, which the planner refuses."""
    grids: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    on_several = set()
    for identities in files:
        kinds = Counter(identity[:-1] for identity in identities.values())
        on_several |= {kind for kind, count in kinds.items() if count > 1}
        for identity in identities.values():
            grids[identity[:-1]][identity.grid] += 1

    def moved(identities: dict[str, Identity]) -> dict[str, Identity]:
        kinds = [i[:-1] for i in identities.values() if i[:-1] not in on_several]
        if not kinds or len({identity.grid for identity in identities.values()}) > 1:
            return identities
        usual = grids[kinds[0]].most_common(1)[0][0]
        return {name: identity._replace(grid=usual) for name, identity in identities.items()}

    return [moved(identities) for identities in files]


def _with_grid_names(variable: VariableRecord, names: dict[str, str]) -> VariableRecord:
    attrs = json.loads(variable.attrs)
    if "coordinates" in attrs:
        attrs["coordinates"] = " ".join(names.get(n, n) for n in attrs["coordinates"].split())
    dims = tuple(names.get(dim, dim) for dim in variable.dims)
    layout = variable.layout
    if layout:
        layout = replace(layout, dims=tuple(names.get(dim, dim) for dim in layout.dims))
    return replace(variable, dims=dims, layout=layout, attrs=json.dumps(attrs))


def _renamed(record: FileRecord, names: dict[str, str], suffixes: dict[str, str]) -> FileRecord:
    """`names` and the suffixes of their grids are by the file's own names of its fields."""
    group = record.groups[""]
    grid_names: dict[str, str] = {}
    for name, suffix in suffixes.items():
        own = group.variables[name].dims[-1].partition("_")[2]
        if own != suffix:
            grid_names |= {_joined(base, own): _joined(base, suffix) for base in GRID_NAMES}
    if not grid_names and all(old == new for old, new in names.items()):
        return record
    names = grid_names | names
    variables = {
        names.get(name, name): _with_grid_names(variable, grid_names) if grid_names else variable
        for name, variable in group.variables.items()
    }
    return replace(record, groups={"": replace(group, variables=variables)})


def name_apart(records: Sequence[FileRecord], asked: Collection[str]) -> list[FileRecord]:
    """The records with names that hold in the whole archive. A name in `asked` is kept."""
    files = [_identities(record) for record in records]
    if not any(files):
        return list(records)
    files = _on_usual_grids(files)
    everything = {identity for identities in files for identity in identities.values()}
    names = shortest_names(everything)
    for name in sorted(asked):
        meant = [identity for identity in everything if name in identity.longer_names()]
        if len(meant) == 1 and name not in names.values():
            names[meant[0]] = name
    suffixes = grid_suffixes(identity.grid for identity in everything)
    return [
        _renamed(
            record,
            {name: names[identity] for name, identity in identities.items()},
            {name: suffixes[identity.grid] for name, identity in identities.items()},
        )
        if identities
        else record
        for record, identities in zip(records, files, strict=True)
    ]
