"""The flags that several commands take, and reading lists, sizes and ranges from flags."""

import re
from typing import Annotated

from typer import Argument, Option

from vstore.errors import UsageError

STORE_HELP = "A folder, or a URL such as s3://bucket/prefix."

Store = Annotated[str, Argument(metavar="STORE", help=STORE_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only report what would happen.")]
Ref = Annotated[str, Option(metavar="NAME", help="A branch, tag or snapshot id.")]
Group = Annotated[str | None, Option(metavar="PATH", help="The group to read.")]
Start = Annotated[
    str | None, Option(metavar="TIME", help="The start of the period, such as 2018-01-01T06.")
]
End = Annotated[
    str | None, Option(metavar="TIME", help="The end of the period, which it excludes.")
]
Variables = Annotated[
    list[str] | None, Option(metavar="NAMES", help="Only these variables: a,b or repeated.")
]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, metavar="N", help="Local processes or threads.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run on.")]


def parse_names(given: list[str] | None) -> list[str]:
    return [name.strip() for part in given or () for name in part.split(",") if name.strip()]


def _pairs(text: str | None, flag: str, value: str, example: str) -> dict[str, tuple[str, ...]]:
    pairs = {}
    for part in text.split(",") if text else ():
        match = re.fullmatch(rf"\s*([^=]+?)\s*=\s*{value}\s*", part)
        if not match:
            raise UsageError(f"Cannot read {part!r} in {flag}. Write it like {example}.")
        pairs[match[1]] = match.groups()[1:]
    return pairs


def parse_sizes(text: str | None, flag: str) -> dict[str, int]:
    pairs = _pairs(text, flag, r"([1-9]\d*)", "y=256,x=256, with sizes above zero")
    return {dim: int(size) for dim, (size,) in pairs.items()}


def parse_ranges(text: str | None, flag: str) -> dict[str, slice]:
    pairs = _pairs(text, flag, r"(-?\d+)?:(-?\d+)?", "y=0:256,x=300:556")
    return {dim: slice(*(int(end) if end else None for end in ends)) for dim, ends in pairs.items()}
