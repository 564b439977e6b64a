"""A progress bar on standard error, where that is a terminal."""

import sys
from collections.abc import Iterable, Iterator


def tracked[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    if total < 2 or not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        yield from bar.track(items, total, description=description)
