"""The table that a notebook shows for samples."""

from collections.abc import Iterable
from html import escape

from vstore.errors import printable
from vstore.sample.sets.concat import Concat, SampleSet
from vstore.sample.sets.join import Join
from vstore.sample.streams.errors import listed

_HEADINGS = "Stream", "Shape", "Frames", "Channels", "Store", "Ruled out"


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
        count = join.ruled_out.get(name)
        ruled_out = "not read" if count is None else f"{count:,}"
        rows.append(
            _row([f"<b>{_text(name)}</b>", _text(shape), frames, channels, store, ruled_out])
        )
    return f"<table>{''.join(rows)}</table>"


def html_of(samples: SampleSet, title: str = "vstore Samples") -> str:
    head, *lines = samples.describe()
    if isinstance(samples, Concat):
        body = [html_of(part, f"part {number}") for number, part in enumerate(samples.parts)]
        if samples.weights is not None:
            body.append(f"<p>weights: {', '.join(f'{w:g}' for w in samples.weights)}</p>")
    else:
        body = [_table(samples), *(f"<p>{_text(n)}</p>" for n in lines[len(samples.streams) :])]
    return f"<div><p><b>{title}</b>: {_text(head)}</p>{''.join(body)}</div>"
