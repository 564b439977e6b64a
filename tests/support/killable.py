"""`python killable.py SOURCE STORE POINT N`: a build that dies at its N-th passing of a point."""

import os
import signal
import sys

import vstore
from vstore.builder.scan import journal
from vstore.storage import commits

POINTS = {
    "scan": (journal.Journal, "add"),
    "write": (commits.Draft, "refer"),
    "checkpoint": (commits.Draft, "checkpoint"),
    "publish": (commits.Draft, "publish"),
}

if __name__ == "__main__":
    source, store, point, count = sys.argv[1:]
    owner, name = POINTS[point]
    original, left = getattr(owner, name), int(count)

    def fatal(*arguments):
        global left
        result = original(*arguments)
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, fatal)
    commits.CHECKPOINT_CHUNKS = 1
    vstore.build(source, store, jobs=1, prune=True)
