"""The short cuts of a GRIB scan: products that repeat, and headers that are fetched ahead."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vstore.builder.sources.grib import headers
from vstore.builder.sources.grib.remote import header_reader
from vstore.builder.sources.view import View
from vstore.codecs.grib import framing

grib = pytest.importorskip("support.grib")

PRODUCTS = {
    "instant": lambda run, lead: {"name": "t", "lead": lead},
    "member": lambda run, lead: {"name": "t", "lead": lead, "member": run % 2},
    "amount": lambda run, lead: {"name": "tp", "stepRange": f"{lead}-{lead + 6}"},
    "total": lambda run, lead: {"name": "tp", "stepRange": f"0-{lead}"},
    "old": lambda run, lead: {"name": "t", "lead": lead, "edition": 1},
    "old sum": lambda run, lead: {"name": "tp", "lead": lead, "edition": 1},
    "old mean": lambda run, lead: {
        "edition": 1,
        "stepType": "avg",
        "stepRange": f"{lead}-{lead + 3}",
    },
}


@cache
def message(product, run, lead):
    return grib.message(grib.cells(run + lead), run=run, **PRODUCTS[product](run, lead))


def described(data):
    read = View.of_bytes(data).read
    try:
        field = headers.describe(next(framing.frames(read)), read)
    except ValueError as error:
        return str(error)
    return replace(field, grid=field.grid and field.grid.label, attributes=[])


def assert_as_if_alone(first, second):
    headers._decoded.clear()  # noqa: SLF001
    alone = described(second)
    headers._decoded.clear()  # noqa: SLF001
    described(first)
    assert described(second) == alone


TIMES = st.tuples(st.sampled_from([0, 6, 31, 700]), st.sampled_from([0, 1, 6, 240]))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.sampled_from(list(PRODUCTS)), TIMES, TIMES)
def test_a_repeat_is_described_as_eccodes_would(product, first, second):
    assert_as_if_alone(message(product, *first), message(product, *second))


@pytest.mark.parametrize("product", ["instant", "amount"])
def test_a_change_in_the_date_or_the_counts_is_never_overlooked(product):
    data = message(product, 6, 6)
    sections = grib.sections(data)
    octets = {1: range(13, 20), 4: (18, 19, 22, *range(38, len(sections[4]) - 4)), 5: (9, 20)}
    for number, own in octets.items():
        for at in (data.index(sections[number]) + octet - 1 for octet in own):
            assert_as_if_alone(data, data[:at] + bytes([data[at] ^ 65]) + data[at + 1 :])


@pytest.mark.parametrize("product", ["instant", "amount", "old"])
def test_eccodes_opens_a_product_once(product, monkeypatch):
    described(message(product, 0, 1))
    monkeypatch.setattr(headers, "opened", None)
    assert described(message(product, 31, 240)).timing.run == 1577836800 + 31 * 3600


@cache
def of_size(rows):
    values = grib.cells(rows, (rows, 100))
    values[0, 0] = np.nan if rows % 2 else 1
    return grib.message(
        values, edition=1 if rows == 30 else 2, **grib.regular_grid(values.shape, 0.1)
    )


def walked(data):
    """The headers as the parser gets them, the rounds of requests, and the bytes fetched."""
    rounds = []

    def fetch_each(spans):
        rounds.append(sum(length for _, length in spans))
        return [memoryview(data)[offset : offset + length] for offset, length in spans]

    return all_headers(header_reader(View.of_remote(len(data), fetch_each))), rounds


def all_headers(read):
    try:
        return [(f, hash(bytes(f.message(read, headers_only=True)))) for f in framing.frames(read)]
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("sizes", [[2], [30], [150], [900], [2, 30, 151, 900], [901]])
def test_600_remote_messages_take_few_rounds(sizes):
    data = b"".join(map(of_size, np.random.default_rng(0).choice(sizes, 600).tolist()))
    found, rounds = walked(data)
    assert found == all_headers(View.of_bytes(data).read)
    assert len(rounds) < 40
    assert sum(rounds) < len(data) / 4 or min(sizes) < 900


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), max_size=12), st.integers(0, 30), st.integers(0, 9000))
def test_what_a_walker_takes_for_a_message_decides_nothing(kinds, repeats, cut):
    plain = of_size(150)
    holding_another = plain[:20000] + of_size(2) + plain[20000 + len(of_size(2)) :]
    parts = [holding_another, grib.joined(plain, plain), b"TTAA00 KWBC\r\r\n" + plain, of_size(2)]
    data = b"".join(parts[kind] for kind in kinds) * repeats
    data = data[: len(data) - cut * (cut % 2)]
    assert walked(data)[0] == all_headers(View.of_bytes(data).read)
