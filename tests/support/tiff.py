"""Writing GeoTIFF files with tifffile."""

import tifffile

WGS84 = {1024: 2, 1025: 1, 2048: 4326}


def geotiff(target, cells, *, keys=WGS84, corner=(10, 50), size=0.5, no_data=None, items=(), **how):
    """`cells` are by band, row and column, or one band. `items` are a band, a role and a text."""
    directory = [1, 1, 0, len(keys), *(n for key in sorted(keys) for n in (key, 0, 1, keys[key]))]
    tags = [
        (33550, "d", 3, (size, size, 0)),
        (33922, "d", 6, (0, 0, 0, *corner, 0)),
        (34735, "H", len(directory), directory),
    ]
    if no_data is not None:
        tags.append((42113, "s", 0, str(no_data)))
    if items:
        lines = (f'<Item name="{r}" sample="{n}" role="{r}">{text}</Item>' for n, r, text in items)
        tags.append((42112, "s", 0, f"<GDALMetadata>{''.join(lines)}</GDALMetadata>"))
    if getattr(cells, "ndim", 2) == 3 and how.setdefault("planarconfig", "contig") == "contig":
        cells = cells.transpose(1, 2, 0)
    tifffile.imwrite(target, cells, photometric="minisblack", extratags=tags, metadata=None, **how)
    return target
