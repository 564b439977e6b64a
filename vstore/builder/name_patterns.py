"""Dates in file names."""

import calendar as month_names
import re

_DIRECTIVES = {
    "Y": r"\d{4}",
    "j": r"\d{3}",
    "b": "[A-Za-z]{3}",
    "B": "|".join(month_names.month_name[1:]),
    "f": r"\d{1,6}",
    **dict.fromkeys("ymdHMS", r"\d\d"),
}


def name_pattern(pattern: str) -> re.Pattern[str]:
    """A `strptime` pattern as a regular expression. `strptime` itself knows one calendar only."""
    pattern = pattern.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")
    expression, seen = "", set()
    for directive, literal in re.findall(r"%([^%])|%?(.)", pattern):
        if directive and directive not in _DIRECTIVES:
            raise ValueError(f"%{directive} is not one of %{', %'.join(_DIRECTIVES)}")
        if directive in seen:
            expression += f"(?:{_DIRECTIVES[directive]})"
        elif directive:
            expression += f"(?P<{directive}>{_DIRECTIVES[directive]})"
            seen.add(directive)
        else:
            expression += re.escape(literal)
    if not seen & {"Y", "y"}:
        raise ValueError("the pattern needs a year, as in '%Y%m%d%H'")
    # A date starts where a run of digits does.
    return re.compile(rf"(?<!\d){expression}" if pattern.startswith("%") else expression)
