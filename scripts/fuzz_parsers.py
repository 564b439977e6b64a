"""Feed truncated and altered files to vstore's parsers, guided by atheris.

    python scripts/fuzz_parsers.py --seconds 60 [radolan odim knmi grib packings tar gzip]

A file must be refused or read rightly. One that crashes or stalls a C library is then given to
a real build, which must survive it with an error. Files that fail are kept in --findings.
For `packings`, what vstore unpacks itself must equal ecCodes' values bit for bit.
"""

import argparse
import collections
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

WATCHED = ["vstore", "tarfile"]
STALL_SECONDS = 10
BUILD_SECONDS = 120
MOST_CHANGES = 3
FIRST_INPUTS = 50


def _choose(provider, data: bytes, places: list[int]):
    """A few changed bytes, or else a length to cut the file to."""
    changes = []
    for _ in range(provider.ConsumeIntInRange(0, MOST_CHANGES)):
        position = places[provider.ConsumeIntInRange(0, len(places) - 1)]
        # Random bytes seldom make another digit, or a length that is nearly right.
        near = (data[position] + provider.ConsumeIntInRange(-4, 4)) % 256
        changes.append((position, near if provider.ConsumeBool() else provider.ConsumeUInt(1)))
    length = None if changes else provider.ConsumeIntInRange(0, len(data) - 1)
    return changes, length


def fuzz(form: str, seconds: float, work: Path, findings: Path) -> None:
    """Runs in a process of its own, which logs each input before it is tried."""
    with atheris.instrument_imports(include=WATCHED):
        from support import damage

        path, sound = work / "source" / "file", []
        path.parent.mkdir(exist_ok=True)
        for data in damage.sound_files(form):
            path.write_bytes(data)
            sound.append(damage.served(path))
            assert not isinstance(sound[-1], str), sound[-1]
    log = (work / "log").open("a", buffering=1)
    tried = set()

    def try_input(choices: bytes) -> None:
        provider = atheris.FuzzedDataProvider(choices)
        index = provider.ConsumeIntInRange(0, len(sound) - 1)
        data = damage.sound_files(form)[index]
        changes, length = _choose(provider, data, damage.header_positions(form, data))
        case = json.dumps([form, index, changes, length])
        if case in tried:
            return
        tried.add(case)
        path.write_bytes(damage.damaged(data, changes, length))
        print("try", case, file=log)
        try:
            refusal = damage.outcome(form, path, sound[index])
        except Exception as error:
            _keep(path, findings, case, f"{type(error).__name__}: {error}")
        else:
            print("refused" if refusal else "read", json.dumps(refusal), file=log)

    flags = [f"-max_total_time={max(1, round(seconds))}", f"-timeout={STALL_SECONDS}"]
    flags += ["-max_len=32", "-len_control=0", f"-artifact_prefix={work}/"]
    corpus = work / "corpus"
    corpus.mkdir(exist_ok=True)
    for index in range(FIRST_INPUTS):
        (corpus / str(index)).write_bytes(random.randbytes(32))
    atheris.Setup([sys.argv[0], *flags, str(corpus)], try_input)
    atheris.Fuzz()


def _keep(path: Path, findings: Path, case: str, what: str) -> None:
    findings.mkdir(exist_ok=True)
    (findings / re.sub(r"\W+", "-", case).strip("-")).write_bytes(path.read_bytes())
    with (findings / "list.txt").open("a") as listing:
        print(case, " ".join(what.split())[:300], file=listing)


def _fault_of_build(work: Path) -> str:
    """What is wrong with a real build of the last input, if anything."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "vstore", "build", work / "source", f"{folder}/store"]
        try:
            done = subprocess.run(command, capture_output=True, timeout=BUILD_SECONDS)
        except subprocess.TimeoutExpired:
            return "the build hangs"
    if done.returncode == 0:
        return "the build takes a file on which a decoder then crashes or stalls"
    if done.returncode < 0 or b"Traceback" in done.stderr:
        return "the build crashes"
    return ""


def run(form: str, seconds: float, findings: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work, end, stops = Path(folder), time.monotonic() + seconds, 0
        while (left := end - time.monotonic()) > 0:
            command = [sys.executable, __file__, form, f"--seconds={left}", f"--work={work}"]
            done = subprocess.run([*command, f"--findings={findings}"], capture_output=True)
            if not (work / "log").exists():
                sys.exit(done.stderr.decode())
            lines = (work / "log").read_text().splitlines()
            if done.returncode:
                stops += 1
                if fault := _fault_of_build(work):
                    _keep(work / "source" / "file", findings, lines[-1].removeprefix("try "), fault)
    counts = collections.Counter(line.partition(" ")[0] for line in lines)
    print(
        f"{form}: {counts['try']:,} inputs, {counts['refused']:,} refused, "
        f"{counts['read']:,} read rightly, {stops} stopped a library"
    )
    # These are answered with a library's or Python's words, which may be unclear.
    borrowed = (re.match(r'refused "damaged \((\w+Error.{0,50})', line) for line in lines)
    for words, count in collections.Counter(m[1] for m in borrowed if m).most_common(8):
        print(f"  {count:6,}  {words}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*")
    parser.add_argument("--seconds", type=float, default=60, help="for each format")
    parser.add_argument("--findings", type=Path, default=Path(tempfile.gettempdir(), "findings"))
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        fuzz(*arguments.formats, arguments.seconds, arguments.work, arguments.findings)
        return
    from support.damage import FORMATS

    listing = arguments.findings / "list.txt"
    listing.unlink(missing_ok=True)
    for form in arguments.formats or FORMATS:
        run(form, arguments.seconds, arguments.findings)
    if listing.exists():
        sys.exit(listing.read_text())


if __name__ == "__main__":
    main()
