"""Loading a set of references, in JSON or Parquet, as keys with their bytes or byte ranges."""

import base64
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from vstore.builder.sources.source import MAX_CHUNKS
from vstore.errors import MissingExtraError, require_extra
from vstore.schema.records import UnfitFileError
from vstore.schema.values import Attrs, Fingerprint
from vstore.storage.location import Location

type Reference = bytes | tuple[str, int, int | None]
"""Bytes, or a URL with an offset and a length; without a length, the whole file."""

_PLAIN_FIELD = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def split_settings(source: Location) -> tuple[str, str]:
    """The path of the references, and the settings after `?` with which to reach their bucket."""
    match = re.fullmatch(r"(.*)\?(\w+=[^?]*)", source.path, re.DOTALL)
    if not match or os.path.exists(source.path):
        return source.path, ""
    # Making the path absolute has joined the two slashes of an endpoint.
    return match[1].rstrip("/"), re.sub(r"(=https?(:|%3[Aa]))/(?!/)", r"\1//", match[2])


def is_references(source: Location) -> bool:
    if not source.is_local:
        return False
    path, _ = split_settings(source)
    if os.path.isdir(path):
        # A Zarr store with consolidated metadata has both files.
        folder = Path(path)
        return (folder / ".zmetadata").is_file() and not (folder / ".zgroup").exists()
    return path.lower().endswith(".json") and os.path.isfile(path)


def fingerprint_of(path: str) -> Fingerprint:
    top = Path(path)
    digest, size = xxhash.xxh3_128(), 0
    for part in sorted(p for p in top.rglob("*") if p.is_file()) if top.is_dir() else [top]:
        content = part.read_bytes()
        digest.update(content)
        size += len(content)
    return Fingerprint(path, size, digest=digest.hexdigest())


def unusable(found: str) -> UnfitFileError:
    way_out = "Make them anew with Kerchunk, or build from the NetCDF files."
    return UnfitFileError("Kerchunk references cannot be used", found, way_out)


def load(path: str) -> tuple[dict[str, Reference], dict[str, str]]:
    """Every key with its reference, and for each array that has lost some, what is wrong."""
    lost: dict[str, str] = {}
    entries = _parquet_entries(path, lost) if os.path.isdir(path) else _json_entries(path)
    return {key: _reference(key, value) for key, value in entries}, lost


def _reference(key: str, value: Any) -> Reference:
    if isinstance(value, dict):
        return json.dumps(value).encode()
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
    if len(value) == 1:
        return value[0], 0, None
    url, offset, length = value[0], int(value[1]), int(value[2])
    if offset < 0 or length <= 0:
        raise unusable(f"{key} has the offset {offset} and the length {length}")
    return url, offset, length


def _json_entries(path: str) -> Iterator[tuple[str, Any]]:
    """fsspec passes over `gen` entries, and some of its versions run templates as code."""
    document = json.loads(Path(path).read_bytes())
    version = document.get("version")
    if version is None:
        yield from document.items()
        return
    if version != 1:
        raise unusable(f"its version is {version!r}; 0 and 1 are known")
    templates = {
        name: _template(text) if "{{" in text else text
        for name, text in document.get("templates", {}).items()
    }
    expand = cache(lambda url: _template(url)(**templates) if templates else url)
    for key, value in document.get("refs", {}).items():
        yield key, [expand(value[0]), *value[1:]] if isinstance(value, list) else value
    for rule in document.get("gen", ()):
        yield from _generated(rule, templates)


def _template(text: str) -> Callable[..., str]:
    if "{{" not in _PLAIN_FIELD.sub("", text):
        return lambda **names: _PLAIN_FIELD.sub(lambda field: str(names[field[1]]), text)
    try:
        import jinja2
        from jinja2 import sandbox
    except ImportError:
        raise MissingExtraError(
            "These references compute with templates, which needs Jinja: pip install jinja2"
        ) from None

    def render(**names: Any) -> str:
        try:
            return str(compiled().render(**names))
        except (jinja2.TemplateError, ArithmeticError) as error:
            raise unusable(f"the template {text!r} fails: {error}") from None

    environment = sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined)
    compiled = cache(lambda: environment.from_string(text))
    return render


def _generated(rule: Attrs, templates: Attrs) -> Iterator[tuple[str, Any]]:
    ranges = {
        name: values
        if isinstance(values, list)
        else range(values.get("start", 0), values["stop"], values.get("step", 1))
        for name, values in rule["dimensions"].items()
    }
    if (count := math.prod(map(len, ranges.values()))) > MAX_CHUNKS:
        raise unusable(f"a gen entry makes {count:,} references")
    fields = ("key", "url", "offset", "length") if rule.keys() & {"offset", "length"} else ()
    makers = [_template(str(rule[field])) for field in fields or ("key", "url")]
    for values in itertools.product(*ranges.values()):
        names = templates | dict(zip(ranges, values, strict=True))
        key, *reference = (make(**names) for make in makers)
        yield key, reference


def _parquet_entries(path: str, lost: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """fsspec takes the chunks of a missing or damaged part for chunks that were never written."""
    top = json.loads(Path(path, ".zmetadata").read_bytes())
    for key, document in top["metadata"].items():
        yield key, document
        name, _, leaf = key.rpartition("/")
        if leaf == ".zarray":
            array = document if isinstance(document, dict) else json.loads(document)
            try:
                yield from _parquet_chunks(path, name, array, top["record_size"])
            except _LostPartError as error:
                lost[name] = str(error)


class _LostPartError(Exception):
    pass


def chunk_grid(name: str, array: Attrs) -> list[int]:
    shape, chunks = array["shape"], array["chunks"]
    sides = list(zip(shape, chunks, strict=True)) if len(shape) == len(chunks) else [(-1, 0)]
    if any(size < 0 or (side < 1 and size) for size, side in sides):
        raise unusable(f"{name} has the shape {shape} in chunks of {chunks}")
    grid = [-(-size // max(side, 1)) for size, side in sides]
    if math.prod(grid) > MAX_CHUNKS:
        raise unusable(f"{name} has {math.prod(grid):,} chunks")
    return grid


def _parquet_chunks(
    path: str, name: str, array: Attrs, part_size: int
) -> Iterator[tuple[str, Any]]:
    fastparquet = require_extra("fastparquet", "parquet")
    if math.prod(array["shape"]) == 1 and not os.path.isdir(os.path.join(path, name)):
        return  # Such as a grid mapping, which has only attributes.
    separator = array.get("dimension_separator") or "."
    positions = itertools.product(*map(range, chunk_grid(name, array) or [1]))
    for number, batch in enumerate(itertools.batched(positions, part_size)):
        part = f"{name}/refs.{number}.parq"
        try:
            with open(os.path.join(path, part), "rb") as file:
                frame = fastparquet.ParquetFile(file).to_pandas()
        except FileNotFoundError:
            raise _LostPartError(
                f"the references lack {part}: it is lost, or none of its chunks was written, "
                "which only JSON references can say"
            ) from None
        except Exception as error:  # The library has no error of its own for a damaged file.
            raise _LostPartError(f"{part} of the references is damaged ({error})") from None
        columns = frame.reindex(columns=["path", "offset", "size", "raw"]).itertuples(index=False)
        for position, (url, offset, size, raw) in zip(batch, columns, strict=False):
            key = f"{name}/{separator.join(map(str, position))}"
            if isinstance(raw, bytes):
                yield key, raw
            elif isinstance(url, str):
                yield key, [url, offset, size] if offset or size else [url]
