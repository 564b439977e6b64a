"""Which dimension is what, wherever it stands."""

from itertools import permutations

import pytest

from vstore.schema.catalog import Catalog, Group, Variable
from vstore.schema.dimensions import Dimensions, dimensions_of

NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}


def found(dims, coordinates=None, leads=()):
    """A coordinate is given by its attributes, or by its dimensions and attributes."""

    def variable(role, own, attrs):
        return Variable(role, tuple(own), (3,) * len(own), None, attrs, ())

    variables = {
        name: variable("coordinate", *(given if isinstance(given, tuple) else ([name], given)))
        for name, given in (coordinates or {}).items()
    }
    catalog = Catalog({"": Group({}, None, variables, leads)})
    return dimensions_of(catalog, "", variable("data", dims, {}))


@pytest.mark.parametrize(
    ("grid", "coordinates"),
    [
        ("y x", {}),
        ("south_north west_east_stag", {}),
        ("height width", {}),
        ("p q", {"p": NORTH, "q": EAST}),
        ("p q", {"p": NORTH | {"positive": "north"}, "q": EAST | {"positive": "east"}}),
        ("p q", {"p": {"axis": "Y"}, "q": {"axis": "X"}}),
        ("p q", {"p": {"standard_name": "grid_latitude"}, "q": {"axis": "X"}}),
        ("p q", {"u": (["p", "q"], NORTH), "v": (["p", "q"], EAST)}),
        ("p", {"u": (["p"], {"standard_name": "latitude", "units": "radian"})}),
        ("ncells", {}),
        ("f p q", {"u": (["f", "p", "q"], NORTH), "v": (["f", "p", "q"], EAST)}),
    ],
)
def test_a_marked_grid_leaves_the_rest_as_levels(grid, coordinates):
    for dims in permutations([*grid.split(), "band"]):
        own = tuple(dim for dim in dims if dim != "band")
        assert found(dims, coordinates) == Dimensions(own, ("band",))


@pytest.mark.parametrize(
    ("level", "attrs"),
    [
        ("k", {"axis": "Z"}),
        ("k", {"positive": "Down"}),
        ("k", {"units": "hPa"}),
        ("k", {"standard_name": "depth"}),
        ("k", {"formula_terms": "a: a b: b ps: ps"}),
        ("lev", {}),
        ("z", {}),
    ],
)
@pytest.mark.parametrize("grid", ["p q", "p"])
def test_a_marked_level_is_never_taken_for_the_grid(level, attrs, grid):
    for dims in permutations([*grid.split(), level]):
        own = tuple(dim for dim in dims if dim != level)
        assert found(dims, {level: attrs}) == Dimensions(own, (level,), is_guessed=True)


def test_without_any_mark_the_grid_comes_last():
    assert found("abc") == Dimensions(("b", "c"), ("a",), is_guessed=True)
    assert found("") == Dimensions((), (), is_guessed=True)


def test_members_and_leads():
    marks = {"e": {"standard_name": "realization"}, "step": {"standard_name": "forecast_period"}}
    dims = ["y", "e", "step", "x", "level"]
    assert found(dims, marks, leads=(0, 1, 2)) == Dimensions(("y", "x"), ("level",), "step", "e")
    assert found(dims, marks) == Dimensions(("y", "x"), ("step", "level"), None, "e")
