"""GRIB messages whose packed data is drawn at random, beyond what ecCodes itself would write."""

import struct

import imagecodecs
import numpy as np

from support import grib

PACKINGS = ("edition 1", "simple", "ccsds", "png", "complex")


def with_sections(data, bodies):
    """A GRIB 2 message with other sections, which are given without their length and number."""
    sections = grib.sections(data)
    for number, body in bodies.items():
        sections[number] = struct.pack(">IB", len(body) + 5, number) + bytes(body)
    body = b"".join(sections.values())
    return data[:8] + (len(body) + 20).to_bytes(8) + body + b"7777"


def _bits(numbers, widths):
    places = np.arange(31, -1, -1)
    bits = (np.asarray(numbers)[:, None] >> places & 1).astype("u1")
    return np.packbits(bits[places < np.broadcast_to(widths, len(bits))[:, None]]).tobytes()


def _signed(number, size=2):
    return (abs(int(number)) | int(number < 0) << 8 * size - 1).to_bytes(size)


def _ccsds(rng, numbers, bits):
    flags, block, interval = int(rng.choice([6, 14])), int(rng.choice([8, 32, 64])), 128
    numbers[len(numbers) // 2 :] *= rng.integers(2)
    cells = numbers.astype(f"<u{1 if bits <= 8 else 2 if bits <= 16 else 4}").tobytes()
    settings = {"bitspersample": bits, "flags": flags & 8, "blocksize": block, "rsi": interval}
    data = imagecodecs.aec_encode(cells, out=2 * len(cells) + 1024, **settings)
    return 42, struct.pack(">BBH", flags, block, interval), data


def _png(numbers, bits):
    size = -(-bits // 8)
    channels = numbers.astype(">u4").view("u1").reshape(1, -1, 4)[..., 4 - size :]
    image = channels.copy() if size > 2 else numbers.astype(f"u{size}")[None]
    return 41, b"", imagecodecs.png_encode(image)


def _complex(rng, count, bits):
    order, marks = rng.integers(3, size=2).tolist()
    edges = np.unique([0, *rng.integers(count, size=count // 20 + 1), count])
    lengths, groups = np.diff(edges), len(edges) - 1
    widths = rng.integers(rng.choice([1, 4, 18, 31]), size=groups)
    bases = np.where(rng.random(groups) < 0.3, 2**bits - 1, rng.integers(2**bits, size=groups))
    bases -= (bases > 0) & (rng.random(groups) < 0.3)
    least, length_bits = int(lengths.min()), int(lengths.max()).bit_length()
    header = struct.pack(">BB8xIBBIBIB", 1, marks, groups, 0, 5, least, 1, lengths[-1], length_bits)
    first = b""
    if order:
        header += bytes([order, 3])
        first = rng.bytes(3 * order) + _signed(rng.integers(-(2 ** min(bits, 22)), 2), 3)
    each = widths.repeat(lengths)
    data = first + _bits(bases, bits) + _bits(widths, 5) + _bits(lengths - least, length_bits)
    return 3 if order else 2, header, data + _bits(rng.integers(1 << each), each)


def _edition_1(rng, present, numbers, bits, binary, decimal):
    data = grib.message(np.ones(present.shape), edition=1)
    product = bytearray(data[8 : 8 + int.from_bytes(data[8:11])])
    grid = data[8 + len(product) :][: int.from_bytes(data[8 + len(product) :][:3])]
    product[26:28], bitmap = _signed(decimal), b""
    if not present.all():
        product[7] |= 0x40
        mask = np.packbits(present).tobytes()
        bitmap = (len(mask) + 6).to_bytes(3) + bytes([-present.size % 8, 0, 0]) + mask
    packed = _bits(numbers, bits) + bytes(int(rng.integers(2)))
    reference = bytes([rng.integers(58, 70) + 128 * rng.integers(2)]) + rng.bytes(3)
    values = bytes([8 * len(packed) - len(numbers) * bits]) + _signed(binary) + reference
    values = (len(packed) + 11).to_bytes(3) + values + bytes([bits]) + packed
    body = product + grid + bitmap + values
    return b"GRIB" + (len(body) + 12).to_bytes(3) + b"\1" + bytes(body) + b"7777"


def drawn(packing, seed, shape=None):
    """A sound message of one of `PACKINGS`, and the number of its cells."""
    rng = np.random.default_rng(seed)
    shape = shape or tuple(rng.integers(2, 24, 2).tolist())
    present = rng.random(shape) < rng.choice([1, 1, 0.9, 0.2])
    present[0, 0] = True
    count = int(present.sum())
    bits = int(rng.choice([8, 16, 24, *rng.integers(1, 31 if packing == "complex" else 33, 6)]))
    binary = int(rng.choice([0, rng.integers(-20, 8), rng.integers(-70, 50)]))
    decimal = int(rng.choice([0, 0, rng.integers(-3, 7), rng.integers(-37, 38)]))
    numbers = rng.integers(2**bits, size=count)
    if packing == "edition 1":
        return _edition_1(rng, present, numbers, bits, binary, decimal), present.size
    if packing == "complex":
        template, more, data = _complex(rng, count, bits)
    elif packing == "ccsds":
        template, more, data = _ccsds(rng, numbers, bits)
    elif packing == "png":
        template, more, data = _png(numbers, bits)
    else:
        template, more, data = 0, b"", _bits(numbers, bits)
    reference = rng.choice([0, 1, 1, 1]) * rng.normal() * 10.0 ** rng.integers(-8, 8)
    header = struct.pack(">IHf", count, template, reference) + _signed(binary) + _signed(decimal)
    bitmap = b"\xff" if present.all() else b"\0" + np.packbits(present).tobytes()
    scanning = {"scanningMode": int(rng.choice([0, 0, 0x10, 0x20, 0x30]))}
    empty = grib.message(np.ones(shape), grid=grib.LAMBERT if rng.integers(2) else None, **scanning)
    bodies = {5: header + bytes([bits, 0]) + more, 6: bitmap, 7: data}
    return with_sections(empty, bodies), present.size
