"""Formulas for derived channels. Python's parser gives the tree, and only arithmetic is run."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vstore.errors import UsageError, counted, unknown_name
from vstore.schema.values import Array

type _Term = Callable[[Mapping[str, Array]], Any]

CONSTANTS = {"pi": math.pi, "nan": math.nan, "inf": math.inf}
"""A channel of the same name comes first. `e` is none, since ECMWF calls evaporation so."""

_LONGEST = 2000
_DEEPEST = 100
_OPERATORS: dict[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.remainder,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.BitAnd: np.logical_and,
    ast.And: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Or: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Not: np.logical_not,
}
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    name: (function, function.nin)
    for name, function in vars(np).items()
    if isinstance(function, np.ufunc)
    and function.nout == 1
    and function.signature is None
    and any(types.startswith(f"{'d' * function.nin}->") for types in function.types)
} | {
    "where": (np.where, 3),
    "clip": (np.clip, 3),
    "round": (np.rint, 1),
    "nan_to_num": (np.nan_to_num, 1),
}
"""With the number of their arguments."""
_FINITE = {"hypot", "abs", "absolute", "fabs", "square", "minimum", "maximum", "clip", "sin", "cos"}
_FINITE |= {"arctan2", "degrees", "radians", "deg2rad", "rad2deg"}
_QUOTED = re.compile(r"`([^`]+)`")


class Formula:
    """Numbers, names, arithmetic, comparisons and NumPy's elementwise functions.

    A name that Python would not take, such as `10u` or `t_0.5`, stands in backticks.
    """

    def __init__(self, text: object) -> None:
        if not isinstance(text, str) or len(text) > _LONGEST:
            raise UsageError(
                f"A formula is a text of at most {_LONGEST:,} characters, such as '1000 * tp'."
            )
        self.names: list[str] = []
        self._quoted = {f"_quoted_{at}_": name for at, name in enumerate(_QUOTED.findall(text))}
        aliases = iter(self._quoted)
        plain = " ".join(_QUOTED.sub(lambda _: f" {next(aliases)} ", text).split())
        if "#" in plain:
            raise UsageError("'#' is not allowed, since it would hide the rest.")
        try:
            tree = ast.parse(plain, mode="eval")
            self._term = self._compile(tree.body, 0)
        except SyntaxError as error:
            near = re.findall(r"\S+", plain[: error.end_offset or None])[-1:]
            raise UsageError(
                f"It cannot be read near {''.join(near)!r}: {error.msg}. A name that is no Python "
                "name goes in backticks, as `10u` does."
            ) from None
        except (UnicodeError, RecursionError, MemoryError):
            raise UsageError("It cannot be read.") from None
        self.keeps_finite = all(map(_keeps_finite, ast.walk(tree)))
        """Whether it is certain to have a value just where all its operands have one."""

    def __call__(self, values: Mapping[str, Array]) -> Any:
        with np.errstate(all="ignore"):
            return self._term(values)

    def _compile(self, node: ast.expr, depth: int) -> _Term:
        if depth > _DEEPEST:
            raise UsageError(f"It nests over {_DEEPEST} operations. Derive its parts one by one.")
        match node:
            case ast.Constant(int() | float() as number) if (
                isinstance(number, float) or number < 1e308
            ):
                return lambda _: float(number)
            case ast.Name(name):
                name = self._quoted.get(name, name)
                self.names += [] if name in self.names else [name]
                if name in CONSTANTS:
                    return lambda values: values.get(name, CONSTANTS[name])
                return operator.itemgetter(name)
            case ast.Attribute(ast.Name("np" | "numpy"), name) if name in CONSTANTS:
                return lambda _: CONSTANTS[name]
            case ast.BinOp(_, ast.BitXor(), _):
                raise UsageError("'^' is no power. Write '**'.")
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                function, arguments = _OPERATORS[type(sign)], [left, right]
            case ast.UnaryOp(sign, operand):
                function, arguments = _OPERATORS[type(sign)], [operand]
            case ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
                function, arguments = _OPERATORS[type(sign)], [left, right]
            case ast.Compare(left, [sign, *signs], [middle, *others]) if signs and not any(
                isinstance(inner, ast.Compare) for inner in ast.walk(middle)
            ):
                # The middle is computed twice, which must not nest.
                function = np.logical_and
                arguments = [
                    ast.Compare(left, [sign], [middle]),
                    ast.Compare(middle, signs, others),
                ]
            case ast.BoolOp(sign, [first, *others]):
                function = _OPERATORS[type(sign)]
                arguments = [first, ast.BoolOp(sign, others) if others[1:] else others[0]]
            case ast.Call(
                ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy"), name), given, []
            ):
                function, arguments = _function(name, len(given)), _with_open_ends(name, given)
            case _:
                raise UsageError(
                    f"{ast.unparse(node)[:200]!r} is not allowed. A formula has numbers, channels, "
                    "arithmetic, comparisons and NumPy's elementwise functions."
                )
        terms = [self._compile(argument, depth + 1) for argument in arguments]
        return lambda values: _as_numbers(function(*(term(values) for term in terms)))


def _keeps_finite(node: ast.AST) -> bool:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name not in ("nan", "inf")
        case ast.BinOp(_, ast.Div(), right):
            return ast.unparse(right) == "pi" or (
                isinstance(right, ast.Constant) and right.value != 0
            )
        case ast.BinOp(_, ast.Pow(), right):
            return isinstance(right, ast.Constant) and right.value in (1, 2, 3, 4)
        case ast.BinOp(_, sign, _) | ast.UnaryOp(sign, _):
            return isinstance(sign, ast.Add | ast.Sub | ast.Mult | ast.USub | ast.UAdd)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *_]):
            return name in _FINITE or (name == "sqrt" and _is_sum_of_squares(first))
    return not isinstance(node, ast.Compare | ast.BoolOp)


def _is_sum_of_squares(node: ast.AST) -> bool:
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return _is_sum_of_squares(left) and _is_sum_of_squares(right)
        case ast.BinOp(left, ast.Mult(), right):
            return ast.dump(left) == ast.dump(right)
        case ast.BinOp(_, ast.Pow(), ast.Constant(2)):
            return True
    return False


def _function(name: str, count: int) -> Any:
    if name not in _FUNCTIONS:
        raise UsageError(unknown_name("function", name, _FUNCTIONS))
    function, wanted = _FUNCTIONS[name]
    if count != wanted:
        raise UsageError(f"{name} takes {counted(wanted, 'argument')}, not {count}.")
    return function


def _with_open_ends(name: str, arguments: list[ast.expr]) -> list[ast.expr]:
    """`clip(x, 0, None)` has no upper end, as in NumPy."""
    ends = {1: -math.inf, 2: math.inf} if name == "clip" else {}
    return [
        ast.Constant(ends[at]) if at in ends and ast.unparse(given) == "None" else given
        for at, given in enumerate(arguments)
    ]


def _as_numbers(result: Any) -> Any:
    """Truth counts as 1, so that it adds up. A Python float does not widen an array."""
    if not np.ndim(result):
        return float(result)
    return result.astype("f4") if result.dtype == bool else result
