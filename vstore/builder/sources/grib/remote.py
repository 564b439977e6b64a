"""Fetching the headers of a remote GRIB file in few rounds of concurrent requests.

Each message tells only where the next one starts. So several walkers search for a message in
different parts of the file and go on from there. They decide nothing: the parser still follows
the file from its start, and finds the bytes that it asks for already here.
"""

from dataclasses import dataclass
from itertools import pairwise

from vstore.builder.sources.view import Span, View
from vstore.codecs.grib import framing

_MOST_WALKERS = 64
_MESSAGES_A_WALKER = 10
_MESSAGES_TO_MEASURE = 3
_HEADER_WINDOW, _LARGEST_WINDOW = 1 << 13, 1 << 19
_SMALL_MESSAGE = 1 << 14
"""Up to this size, fetching messages whole is cheaper than a request for each."""
_LARGEST_HEADER, _LARGEST_BITMAP = 1 << 16, 1 << 18


class _NotFetchedError(Exception):
    """Its arguments are the offset and length of a read."""


@dataclass
class _Walker:
    """It is in charge of the messages that start from `at` to `stop`."""

    at: int
    stop: int
    typical: int = 0
    """The mean size of the messages around here."""
    reach: int = 0
    """How far into the latest message its values began. A bitmap is not worth a second request."""
    is_searching: bool = False
    messages: int = 0
    walked: int = 0
    windows: tuple[tuple[int, bytes], ...] = ((0, b""),)
    """The latest first. A message's sections are read only after its end has been found."""


class _Headers:
    def __init__(self, view: View) -> None:
        self._view, self._held = view, dict[Span, bytes]()

    def read(self, offset: int, length: int) -> bytes:
        return self._held.get((offset, length)) or self._view.read(offset, length)

    def fetch(self) -> None:
        walkers = [_Walker(0, self._view.size)]
        while walkers:
            wanted = [(walker, span) for walker in walkers if (span := self._advance(walker))]
            walkers = [walker for walker, _ in wanted]
            self._view.expect([span for _, span in wanted])
            for walker, span in wanted:
                walker.windows = (span[0], self._view.read(*span)), *walker.windows[:2]
                walkers += _split(walker, _MOST_WALKERS - len(walkers))

    def _advance(self, walker: _Walker) -> Span | None:
        """Go as far as the window allows, and name the next, unless the walker is done."""
        try:
            if walker.is_searching:
                _search(walker)
            self._walk(walker)
        except _NotFetchedError as lack:
            offset, length = lack.args
            if walker.is_searching:
                length = min(
                    max(walker.typical // 2, 2 * len(walker.windows[0][1])), _LARGEST_WINDOW
                )
            elif 0 < walker.typical <= _SMALL_MESSAGE:
                length += min(max(walker.stop - offset, 0), 32 * walker.walked, _LARGEST_WINDOW)
            elif walker.reach < _LARGEST_BITMAP:
                length = max(length, walker.reach + _HEADER_WINDOW)
            return offset, min(max(length, _HEADER_WINDOW), self._view.size - offset)
        except ValueError:
            pass  # If this was a message, the parser will say what is wrong with it.
        return None

    def _walk(self, walker: _Walker) -> None:
        def read(offset: int, length: int) -> bytes:
            if (offset, length) in self._held:
                return self._held[offset, length]
            end = min(offset + length, self._view.size)
            if length > _LARGEST_HEADER or end <= offset:
                return bytes(max(end - offset, 0))  # The parser fetches such a section itself.
            for start, window in walker.windows:
                if start <= offset < end <= start + len(window):
                    self._held[offset, length] = window[offset - start : end - start]
                    return self._held[offset, length]
            raise _NotFetchedError(offset, length)

        for frame in framing.frames(read, walker.at) if walker.at < walker.stop else ():
            frame.message(read, headers_only=True)
            if frame.edition == 1 or frame.stop - frame.start == int.from_bytes(
                read(frame.start + 8, 8)
            ):
                walker.reach = frame.sections[-1].offset - frame.start
                walker.messages += 1
                walker.walked += frame.stop - frame.start
                walker.at, walker.typical = frame.stop, walker.walked // walker.messages
                if walker.at >= walker.stop:
                    return


def _search(walker: _Walker) -> None:
    start, window = walker.windows[0]
    if found := framing.START.search(window):
        walker.at, walker.is_searching = start + found.start(), False
        return
    # A message's start may lie across the end of the window.
    walker.at += max(len(window) - 7, 1) if window else 0
    if walker.at < walker.stop:
        raise _NotFetchedError(walker.at, 0)


def _split(walker: _Walker, most: int) -> list[_Walker]:
    """New walkers for a stretch that is too long for one."""
    if walker.messages < _MESSAGES_TO_MEASURE:
        return []
    rest, typical = walker.stop - walker.at, walker.typical
    share = _LARGEST_WINDOW if typical <= _SMALL_MESSAGE else _MESSAGES_A_WALKER * typical
    count = min(rest // share, most + 1)
    if count < 2:
        return []
    edges = [walker.at + rest * part // count for part in range(1, count + 1)]
    walker.stop = edges[0]
    return [
        _Walker(at, stop, typical, walker.reach, is_searching=True) for at, stop in pairwise(edges)
    ]


def header_reader(view: View) -> framing.Read:
    """Reads as the view does, but with the headers of a remote file at hand."""
    if not view.is_remote:
        return view.read
    headers = _Headers(view)
    headers.fetch()
    return headers.read
