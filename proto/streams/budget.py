"""Bounds the number of streams, and the memory that their credit promises."""

from proto.limits import KIB

_BULK_WINDOW_BYTES = 2048 * KIB
_INTERACTIVE_WINDOW_BYTES = 128 * KIB
_SMALL_WINDOW_BYTES = 32 * KIB


class StreamBudget:
    """For one session, or for all of a replica's.

    Streams that peers open are counted apart from this end's, so that they cannot crowd those out. A stream's
    window takes at most half of what is left of `window_bytes`, so later streams get smaller ones, and are slower.
    """

    def __init__(self, streams: int, window_bytes: int) -> None:
        self.max_streams = streams
        self._streams = {True: 0, False: 0}  # by whether this end opened them
        self._room_bytes = window_bytes

    def is_full(self, own: bool) -> bool:
        return self._streams[own] >= self.max_streams

    def window_for(self, interactive: bool) -> int:
        wanted_bytes = _INTERACTIVE_WINDOW_BYTES if interactive else _BULK_WINDOW_BYTES
        return max(min(wanted_bytes, self._room_bytes // 2), _SMALL_WINDOW_BYTES)

    def take(self, own: bool, window_bytes: int) -> None:
        self._streams[own] += 1
        self._room_bytes -= window_bytes

    def give_back(self, own: bool, window_bytes: int) -> None:
        self._streams[own] -= 1
        self._room_bytes += window_bytes
