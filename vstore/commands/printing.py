"""Printing a command's result, as text or as JSON."""

import json
import math
import re
from typing import Any

import msgspec

from vstore.errors import printable


def _for_json(value: Any) -> Any:
    """JSON has no NaN, and no way to spell bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {_for_json(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"[\ud800-\udfff]", lambda match: printable(match[0]), value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(result: object) -> None:
    print(json.dumps(_for_json(msgspec.to_builtins(result, enc_hook=str.__str__)), indent=2))


def show(result: Any, as_json: bool, text: object = None) -> None:
    """Print a result: as JSON, as `text`, or as its own `lines()`."""
    if as_json:
        print_json(result)
    else:
        print(printable(*result.lines()) if text is None else printable(text))
