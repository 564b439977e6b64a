"""The writer's memory over 1,000 anchors: `python scripts/bench_writer.py`. It needs psutil."""

import tempfile
import time
from pathlib import Path

import psutil

import vstore
from vstore.commands.synthetic import write_archive

ANCHORS, STEPS, SHAPE = 1000, 3, (128, 128)


def measure(tiles: vstore.Samples, path: Path) -> None:
    """Writes persistence, with a batch for each anchor."""
    process, started, resident = psutil.Process(), time.process_time(), []
    with tiles.writer("target", path) as writer:
        loader = vstore.Loader(tiles, len(tiles) // ANCHORS, shuffle=False)
        for count, batch in enumerate(loader, 1):
            writer.add(batch, batch["input"].repeat(STEPS, axis=1))
            if count % (ANCHORS // 5) == 0:
                resident.append(f"{process.memory_info().rss / 1e6:.0f}")
    print(f"| `{path.suffix}` | {' | '.join(resident)} | {time.process_time() - started:.1f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_archive(folder / "archive", range(ANCHORS // 24 + 1), SHAPE)
        vstore.build(folder / "archive", folder / "store", jobs=1)
        # A cache would grow until it is full, and hide what the writer takes.
        reader = vstore.Reader(folder / "store", cache_bytes=0)
        samples = reader.samples(1, STEPS, crop={"y": 72, "x": 72}).without("target")
        counts = " | ".join(f"{ANCHORS * fifths // 5:,}" for fifths in range(1, 6))
        print(f"\n| Resident MB after so many anchors | {counts} | CPU, s |\n|---|{'--:|' * 6}")
        for suffix in (".nc", ".zarr"):
            measure(samples[:ANCHORS].tiles(overlap=16), folder / f"forecast{suffix}")


if __name__ == "__main__":
    main()
