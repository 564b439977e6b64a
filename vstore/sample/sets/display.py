"""How samples are shown: as text, and as a table in a notebook."""

from collections.abc import Iterable, Iterator
from html import escape

import numpy as np

from vstore.errors import counted, printable
from vstore.sample.sets.concat import Concat, SampleSet
from vstore.sample.sets.join import Join
from vstore.sample.sets.spec import format_range
from vstore.sample.streams.errors import listed

_HEADINGS = "Stream", "Shape", "Frames", "Channels", "Store", "Candidates"


def _head(samples: SampleSet) -> str:
    if isinstance(samples, Concat):
        return f"{len(samples):,} in {counted(len(samples.parts), 'part')}"
    covered = f", {format_range(samples.outer_anchors(), samples.axis)}" if len(samples) else ""
    return f"{len(samples):,}{covered}; {counted(samples.complete.candidate_count, 'candidate')}"


def _part_heads(samples: Concat) -> Iterator[tuple[str, SampleSet]]:
    for number, part in enumerate(samples.parts):
        drawn = f"; {np.diff(samples.shares)[number]:,} an epoch" if samples.weights else ""
        yield f"part {number}: {_head(part)}{drawn}", part


def _notes(join: Join) -> Iterator[str]:
    yield from (f"{cause} {count:,}" for cause, count in join.left_out().items() if count)
    if (overlap := join.spec.tile_overlap) is not None:
        yield f"tiles: {len(join.placement.tiles(overlap)):,} an anchor"


def _ruled_out(join: Join, name: str) -> str:
    count = join.complete.ruled_out.get(name)
    why = count and join.streams[name].why_lacking()
    return "not read" if count is None else f"ruled out {count:,}{f'. {why}' if why else ''}"


def _lines(samples: SampleSet) -> Iterator[str]:
    if isinstance(samples, Concat):
        for head, part in _part_heads(samples):
            yield from (head, *(f"  {line}" for line in _lines(part)))
        return
    for name, stream in samples.streams.items():
        sizes = samples.placement.sizes(name)
        yield f"{name}: {stream.describe(sizes)}; {_ruled_out(samples, name)}"
    yield from _notes(samples)


def text_of(samples: SampleSet) -> str:
    lines = (f"  {line}" for line in _lines(samples))
    return printable(f"<vstore Samples: {_head(samples)}>", *lines)


def _text(text: object) -> str:
    """Names come from files, so they may hold anything."""
    return escape(printable(text))


def _row(cells: Iterable[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag} style="text-align: left">{c}</{tag}>' for c in cells)}</tr>"


def _table(join: Join) -> str:
    rows = [_row(_HEADINGS, "th")]
    for name, stream in join.streams.items():
        dims = ["step"] * stream.has_steps + ["channel", *stream.grid.dims]
        shape = ", ".join(f"{dim}: {n}" for dim, n in zip(dims, join.shape(name), strict=True))
        channels, all_channels = _text(listed(stream.channels)), _text(", ".join(stream.channels))
        if channels != all_channels:
            channels = f"<details><summary>{channels}</summary>{all_channels}</details>"
        frames = _text(stream.spec.at) if stream.has_steps else "static"
        store = _text(stream.archive.snapshot.address.store)
        ruled_out = _text(_ruled_out(join, name))
        rows.append(
            _row([f"<b>{_text(name)}</b>", _text(shape), frames, channels, store, ruled_out])
        )
    return f"<table>{''.join(rows)}</table>"


def html_of(samples: SampleSet, head: str | None = None) -> str:
    head = head or f"vstore Samples: {_head(samples)}"
    if isinstance(samples, Concat):
        body = [html_of(part, own) for own, part in _part_heads(samples)]
    else:
        body = [_table(samples), *(f"<p>{_text(note)}</p>" for note in _notes(samples))]
    return f"<div><p><b>{_text(head)}</b></p>{''.join(body)}</div>"
