"""Which dimension of a variable is lead, member, level or grid, by CF attributes and coordinates.

Time is no question here: the catalog keeps it apart, in `Variable.time_axis`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from vstore.schema.catalog import LEAD_DIM, Catalog, Variable
from vstore.schema.values import Attrs, lineage

type Kind = Literal["lead", "member", "level", "x", "y", "cell"]
type Geographic = Literal["latitude", "longitude"]

_STANDARD_NAMES: dict[Kind, str] = {
    "lead": "forecast_period",
    "member": "realization",
    "level": "air_pressure altitude depth height model_level_number air_potential_temperature "
    "sea_water_pressure height_above_mean_sea_level",
    "y": "latitude grid_latitude projection_y_coordinate projection_y_angular_coordinate",
    "x": "longitude grid_longitude projection_x_coordinate projection_x_angular_coordinate",
}
_NAMES: dict[Kind, str] = {
    "member": "number member members member_id realization realisation ens ensemble "
    "ensemble_member",
    "level": "level levels lev plev depth height pressure_level isobaricinhpa hybrid model_level "
    "bottom_top bottom_top_stag deptht depthu depthv depthw altitude z nz nz1 ilev zlev "
    "layer pressure sigma s_rho s_w soil_layers_stag",
    "y": "y lat latitude rlat south_north south_north_stag ny yc",
    "x": "x lon longitude rlon west_east west_east_stag nx xc",
    "cell": "cell cells ncells ncol values node nodes nod2 point points station stations "
    "feature_id gridpoint",
}
_PRESSURE_UNITS = {"Pa", "hPa", "mbar", "millibar", "millibars"}
_GEOGRAPHIC: dict[Geographic, tuple[str, str]] = {
    "latitude": (
        "degrees_north degree_north degrees_n degree_n degreen degreesn",
        "lat latitude latitudes nav_lat xlat clat",
    ),
    "longitude": (
        "degrees_east degree_east degrees_e degree_e degreee degreese",
        "lon longitude longitudes nav_lon xlong clon",
    ),
}


@dataclass(frozen=True)
class Dimensions:
    """A variable's dimensions but time, each in the variable's own order."""

    grid: tuple[str, ...]
    levels: tuple[str, ...]
    """Vertical ones, and any others that are none of the rest, such as bands."""
    lead: str | None = None
    member: str | None = None
    is_guessed: bool = False
    """Whether nothing marks the grid, so that it is the last two dimensions."""


def is_geographic(name: str, attrs: Attrs, which: Geographic) -> bool:
    """Whether a variable holds true latitudes or longitudes, which a rotated grid's are not."""
    units, names = _GEOGRAPHIC[which]
    standard_name = attrs.get("standard_name")
    if standard_name == f"grid_{which}":
        return False
    has_units = str(attrs.get("units")).lower() in units.split()
    return standard_name == which or has_units or name.lower() in names.split()


def kind_of(dim: str, attrs: Attrs) -> Kind | None:
    """What a dimension is, by the attributes of its coordinate or else by its name."""
    for kind, standard_names in _STANDARD_NAMES.items():
        if attrs.get("standard_name") in standard_names.split():
            return kind
    axis, units = str(attrs.get("axis")).upper(), str(attrs.get("units"))
    # Some files give latitudes and longitudes a `positive` too: north, or east.
    is_upright = str(attrs.get("positive")).lower() in ("up", "down")
    if axis == "Z" or is_upright or "formula_terms" in attrs or units in _PRESSURE_UNITS:
        return "level"
    if axis == "Y" or is_geographic(dim, attrs, "latitude"):
        return "y"
    if axis == "X" or is_geographic(dim, attrs, "longitude"):
        return "x"
    return next((kind for kind, names in _NAMES.items() if dim.lower() in names.split()), None)


def geographic_coordinate(
    variables: Mapping[str, Variable], variable: Variable, which: Geographic
) -> str | None:
    """The name of a variable's latitudes or longitudes; one that it names itself comes first."""
    found = [
        name
        for name, candidate in variables.items()
        if set(candidate.dims) <= set(variable.dims) and is_geographic(name, candidate.attrs, which)
    ]
    named = str(variable.attrs.get("coordinates", "")).split()

    def merit(name: str) -> tuple[bool, ...]:
        candidate = variables[name]
        return bool(candidate.dims), name in named, candidate.role == "coordinate"

    return max(found, key=merit, default=None)


def visible_variables(catalog: Catalog, group: str) -> dict[str, Variable]:
    """The variables of a group and of its ancestors; the nearest of a name wins."""
    paths = reversed(lineage(group))
    return {name: v for path in paths for name, v in catalog.groups[path].variables.items()}


def kinds_of(catalog: Catalog, group: str, variable: Variable) -> dict[str, Kind | None]:
    """What each dimension is marked as, or None."""
    variables = visible_variables(catalog, group)
    kinds = {
        dim: kind_of(dim, variables[dim].attrs if dim in variables else {}) for dim in variable.dims
    }
    if kinds.keys() >= {"height", "width"}:
        kinds |= {"height": "y", "width": "x"}
    if catalog.groups[group].leads and LEAD_DIM in kinds:
        kinds[LEAD_DIM] = "lead"
    coordinates = [geographic_coordinate(variables, variable, which) for which in _GEOGRAPHIC]
    spanned = {dim for name in coordinates if name for dim in variables[name].dims}
    for dim in spanned:
        if kinds[dim] is None:
            kinds[dim] = "cell"
    return kinds


def dimensions_of(catalog: Catalog, group: str, variable: Variable) -> Dimensions:
    """Only a store of forecast runs has a lead; in any other, such a dimension is a level."""
    has_runs = bool(catalog.groups[group].leads)
    kinds = kinds_of(catalog, group, variable)
    marked = [dim for dim, kind in kinds.items() if kind in ("x", "y", "cell")]
    unmarked = [dim for dim, kind in kinds.items() if kind is None]
    grid = marked
    if not marked:
        grid = unmarked[-2:]
    elif len(marked) == 1 and kinds[marked[0]] != "cell":
        grid = marked + unmarked[-1:]
    lead = LEAD_DIM if has_runs and LEAD_DIM in kinds else None
    member = next((dim for dim, kind in kinds.items() if kind == "member"), None)
    return Dimensions(
        grid=tuple(dim for dim in variable.dims if dim in grid),
        levels=tuple(dim for dim in variable.dims if dim not in (*grid, lead, member)),
        lead=lead,
        member=member,
        is_guessed=not marked,
    )
