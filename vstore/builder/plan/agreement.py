"""Whether the files of one variable agree in grid, kind and units, and making spellings one."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.pieces import Holder
from vstore.builder.plan.timeline import Majority, commonest
from vstore.builder.sources import cf
from vstore.errors import Problem
from vstore.schema import dates
from vstore.schema.records import EXCLUDE, FileRecord, VariableRecord
from vstore.schema.values import Attrs

GRIDS_DIFFER = "Grids differ"

_NAMING_ATTRIBUTES = {
    *("long_name", "standard_name", "units", "axis", "positive", "formula_terms"),
    *("coordinates", "grid_mapping", "bounds", "climatology", "_Encoding"),
}
_PROSE_ATTRIBUTES = {"long_name", "comment", "history", "description", "units"}
_PROJ_ATTRIBUTES = {"proj4", "proj4_params", "proj4text", "proj4_string", "proj", "projdef"}


def merged_attributes(texts: Iterable[str]) -> Attrs:
    """The attributes on which files agree; of names and links, the first file's."""
    merged: Attrs = {}
    disputed = set()
    for text in dict.fromkeys(texts):
        for name, value in json.loads(text).items():
            if merged.setdefault(name, value) != value and name not in _NAMING_ATTRIBUTES:
                disputed.add(name)
    return {name: value for name, value in merged.items() if name not in disputed}


def attribute_premises(texts: Iterable[tuple[FileRecord, str]]) -> object:
    """What `merged_attributes` rests on and does not show.

    That is whether files dispute an attribute or none has it, and whose word settles a dispute.
    """
    first_files: dict[str, str] = {}
    for file, text in texts:
        first_files.setdefault(text, file.path)
    firsts: dict[str, tuple[object, str]] = {}
    settled = {}
    for text, path in first_files.items():
        for name, value in json.loads(text).items():
            if firsts.setdefault(name, (value, path))[0] != value and name in _NAMING_ATTRIBUTES:
                settled[name] = firsts[name][1]
    return sorted(firsts), sorted(settled.items())


@lru_cache(maxsize=1024)
def same_units(a: str, b: str) -> bool:
    """By their spelling, or else as UDUNITS understands them."""
    if cf.unit_meaning(a) == cf.unit_meaning(b):
        return True
    import cf_units

    try:
        with cf_units.suppress_errors():
            first, second = (cf_units.Unit(cf.tidy_units(units)) for units in (a, b))
    except ValueError:
        return False
    return bool(first.is_udunits() and first == second)


def _kinds(holders: Sequence[Holder]) -> list[VariableRecord]:
    """One record for each way in which files describe the variable."""
    return list(
        {(v.dims, v.shape, v.dtype, v.units, v.coding.calendar): v for _, v in holders}.values()
    )


def are_alike(holders: Sequence[Holder]) -> bool:
    """Whether there is no spelling to unify, and no difference in grid, kind or units."""
    return len(_kinds(holders)) == 1


def _changed(
    holders: Sequence[Holder], change: Callable[[VariableRecord], VariableRecord]
) -> list[Holder]:
    return [(file, change(variable)) for file, variable in holders]


def _with_last_dim(variable: VariableRecord, dim: str, size: int) -> VariableRecord:
    dims = (*variable.dims[:-1], dim)
    layout = variable.layout and replace(variable.layout, dims=dims)
    return replace(variable, dims=dims, shape=(*variable.shape[:-1], size), layout=layout)


def _in_unit(variable: VariableRecord, units: str) -> VariableRecord:
    """A duration that reads as a number of `units`."""
    factor = (cf.duration_unit(variable.units) or 0) // (cf.duration_unit(units) or 1) or 1
    attrs = json.loads(variable.attrs) | {"units": units}
    coding = variable.coding
    if variable.dtype[1:] == "i8" and "dtype" in attrs and not coding.fills:
        coding = replace(coding, fills=(int(np.iinfo("i8").min),))  # As xarray writes NaT.
    if factor > 1:
        scale, offset = (coding.scale or 1.0) * factor, coding.offset and coding.offset * factor
        coding = replace(coding, scale=scale, offset=offset, unpacked="float64")
    if "dtype" in attrs:
        attrs["dtype"] = "timedelta64[ns]"
    digest = variable.digest and f"{variable.digest}*{factor}"
    return replace(variable, units=units, attrs=json.dumps(attrs), coding=coding, digest=digest)


def in_one_spelling(path: str, holders: Sequence[Holder], majority: Majority) -> Sequence[Holder]:
    """The records without the differences that mean nothing."""
    kinds = _kinds(holders)
    if all(v.dtype == "|S1" and v.dims for v in kinds):
        # Writers size and name the last dimension of text for each file's longest string.
        widest = max(kinds, key=lambda v: v.shape[-1])
        return _changed(holders, lambda v: _with_last_dim(v, widest.dims[-1], widest.shape[-1]))
    if all(v.is_bounds and v.dims for v in kinds) and len({v.dims[-1] for v in kinds}) > 1:
        ends = majority(("ends", path), [(file, v.dims[-1]) for file, v in holders])
        holders = _changed(holders, lambda v: _with_last_dim(v, ends, v.shape[-1]))
    sizes = {cf.duration_unit(v.units) for v in kinds if v.units}
    if len(sizes) > 1 and None not in sizes and not any(v.is_text for v in kinds):
        finest = [name for name, size in dates.UNITS.items() if size in sizes][-1]
        holders = _changed(holders, lambda v: _in_unit(v, finest))
    return holders


def _own_grid(variable: VariableRecord) -> list[tuple[str, int]]:
    joined = [axis.name for axis in variable.axes]
    return [
        side for side in zip(variable.dims, variable.shape, strict=True) if side[0] not in joined
    ]


def _describe_grid(variable: VariableRecord) -> str:
    return f"({', '.join(f'{dim}={size}' for dim, size in _own_grid(variable))})"


def _kind(variable: VariableRecord) -> str:
    if variable.coding.calendar:
        calendar = variable.coding.calendar
        return f"dates in the {'standard' if calendar in dates.GREGORIAN else calendar} calendar"
    return "text" if variable.is_text else "numbers"


def agreeing(
    path: str,
    holders: Sequence[Holder],
    cause: str,
    meaning: Callable[[VariableRecord], Hashable],
    describe: Callable[[VariableRecord], str],
) -> tuple[Sequence[Holder], list[Problem]]:
    """The holders that mean what most do, and the others' problems. None contradicts nothing."""
    meanings = [meaning(variable) for _, variable in holders]
    if len(set(meanings) - {None}) < 2:
        return holders, []
    usual = commonest(found for found in meanings if found is not None)
    model_file, model = holders[meanings.index(usual)]
    expected = f"{describe(model)} as in {model_file.path}"
    kept, problems = [], []
    for (file, variable), found in zip(holders, meanings, strict=True):
        if found in (usual, None):
            kept.append((file, variable))
        else:
            problems.append(problem(cause, file.path, path, describe(variable), expected))
    return kept, problems


def problem(cause: str, file: str, variable: str, found: str, expected: str | None) -> Problem:
    return Problem(
        cause=cause, file=file, variable=variable, found=found, expected=expected, way_out=EXCLUDE
    )


def of_one_kind(path: str, holders: Sequence[Holder]) -> tuple[Sequence[Holder], list[Problem]]:
    """The holders whose grid, kind and units are those of most, and the others' problems."""
    kinds = _kinds(holders)
    spellings = list(dict.fromkeys(v.units for v in kinds if v.units))
    units = {own: next(s for s in spellings if same_units(s, own)) for own in spellings}
    aspects: list[tuple[str, Callable[[VariableRecord], Hashable], Callable[[VariableRecord], str]]]
    aspects = [
        (GRIDS_DIFFER, lambda v: frozenset(_own_grid(v)), _describe_grid),
        ("Variables hold different kinds of values", _kind, _kind),
        ("Units differ", lambda v: units.get(v.units), lambda v: f"units {v.units!r}"),
    ]
    problems: list[Problem] = []
    for cause, meaning, describe in aspects:
        if len({meaning(variable) for variable in kinds} - {None}) > 1:
            holders, found = agreeing(path, holders, cause, meaning, describe)
            problems += found
    return holders, problems


def _terms(value: object, name: str) -> object:
    """A text as its words and numbers, so that "0 2.5" and "0.0, 2.5" are one."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    words = sorted(value.split()) if name in _PROJ_ATTRIBUTES else [value]
    text = " ".join(words).translate(str.maketrans(",=[]()", "      "))
    terms: list[object] = []
    for word in text.split():
        try:
            terms.append(float(word))
        except ValueError:
            terms.append(word)
    return terms


def _same_value(a: object, b: object) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same_value, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=2**-23)
    return a == b


def mapping_problems(path: str, holders: Sequence[Holder], usual: str) -> list[Problem]:
    """A grid mapping is what its attributes mean; its value is often junk."""
    model, problems = json.loads(usual), []
    for file, variable in holders:
        attrs = {} if variable.attrs == usual else json.loads(variable.attrs)
        for key in sorted((attrs.keys() & model.keys()) - _PROSE_ATTRIBUTES) if attrs else ():
            own, other = attrs[key], model[key]
            if own != other and not _same_value(_terms(own, key), _terms(other, key)):
                problems.append(
                    problem(GRIDS_DIFFER, file.path, path, f"{key}={own!r}", repr(other))
                )
                break
    return problems


def mapping_attributes(holders: Sequence[Holder], usual: str) -> Attrs:
    """Spellings differ where meanings do not, so the usual one of each attribute stays."""
    kept = {
        name: value for name, value in json.loads(usual).items() if name not in _PROSE_ATTRIBUTES
    }
    return merged_attributes(variable.attrs for _, variable in holders) | kept
