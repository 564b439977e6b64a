"""ecCodes in processes that are forked while other threads decode, and in those that lack it."""

from support.grib import cells, message, write
from support.processes import python

import vstore

BY_ECCODES = {"packingType": "grid_ieee"}
FORKS = """
    import os, signal, sys, threading
    import numpy as np
    from vstore.codecs.grib import decode_into

    data = open(sys.argv[1], "rb").read()
    stop = threading.Event()

    def decoded():
        out = np.empty((4, 6), "f4")
        decode_into(data, out)
        return out

    def keep_decoding():
        while not stop.is_set():
            decoded()

    threads = [threading.Thread(target=keep_decoding) for _ in range(3)]
    for thread in threads:
        thread.start()
    codes = []
    while len(codes) < 60 and not any(codes):
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(int(decoded().sum() != float(sys.argv[2])))
        codes.append(os.waitpid(child, 0)[1])
    stop.set()
    print(len(codes), sum(codes))
"""


def test_children_forked_while_threads_decode_do_not_hang(tmp_path):
    """The first fork meets the import of ecCodes."""
    path = write(tmp_path / "a.grib2", message(cells(0), **BY_ECCODES))
    assert python(FORKS, path, cells(0).sum()).stdout.split() == ["60", "0"]


WORKERS = """
    import multiprocessing, sys, threading, vstore

    windows = vstore.Reader(sys.argv[1], cache_bytes=0).windows(2)
    stop = threading.Event()

    def total(at):
        return float(windows[at]["t"].sum())

    def keep_reading():
        while not stop.is_set():
            total(0)

    threading.Thread(target=keep_reading).start()
    try:
        for _ in range(3):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                print(*pool.map_async(total, range(3)).get(60))
    finally:
        stop.set()
"""


def test_workers_forked_from_a_busy_reader_give_the_right_values(source, store):
    write(source / "a.grib2", *(message(cells(lead), lead=lead, **BY_ECCODES) for lead in range(4)))
    vstore.build(source, store)
    totals = [cells(at).sum() + cells(at + 1).sum() for at in range(3)]
    assert list(map(float, python(WORKERS, store).stdout.split())) == totals * 3


def test_without_eccodes_the_error_gives_the_install_command(source, store, tmp_path):
    write(source / "a.grib2", message(cells(0), **BY_ECCODES))
    vstore.build(source, store)
    (tmp_path / "eccodes.py").write_text("raise ImportError('absent')")
    code = """
        import os, sys
        os.environ["PYTHONPATH"] = os.pathsep.join([sys.argv[3], *sys.path])
        sys.path.insert(0, sys.argv[3])
        import vstore
        read = lambda: vstore.Reader(sys.argv[1]).read()
        for call in (read, lambda: vstore.build(sys.argv[2], sys.argv[3] + "/other")):
            try:
                call()
            except vstore.MissingExtraError as error:
                print(error)
    """
    printed = python(code, store, source, tmp_path).stdout
    assert printed.count("pip install") == printed.count("[grib]") == 2
