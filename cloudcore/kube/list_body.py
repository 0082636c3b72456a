"""Cuts the body of a list into smaller lists while it arrives, so that its size does not decide our memory.

A page is limited by its number of objects, and 500 Secrets can take hundreds of MiB.
"""

_PART_BYTES = 512 << 10
_ITEMS_START = b'"items":['
_BETWEEN_OBJECTS = b'},{"'
_AFTER_A_STRING = b",:]} \t\r\n"
_NEITHER_QUOTE_NOR_BRACE = bytes(set(range(256)) - set(b'"{}'))


class ListBody:
    """Holds about half a MiB, and the object that is arriving. It cuts only the compact JSON that servers send."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._buffer = bytearray()
        self._cut_at_bytes = _PART_BYTES

    def feed(self, chunk: bytes) -> bytes | None:
        """Once enough has arrived, takes out the complete objects and returns them as `{"items": [...]}`."""
        buffer = self._buffer
        buffer += chunk
        self.size_bytes += len(chunk)
        if len(buffer) < self._cut_at_bytes:
            return None
        part = None
        if (start := buffer.find(_ITEMS_START)) >= 0:
            start += len(_ITEMS_START)
            if end := _end_of_complete_objects(buffer, start):
                part = b"".join((b"{", _ITEMS_START, buffer[start:end], b"]}"))
                del buffer[start : end + 1]
        self._cut_at_bytes = len(buffer) + _PART_BYTES
        return part

    def rest(self) -> bytes:
        """The whole body, less the objects that `feed` has returned."""
        return bytes(self._buffer)


def _end_of_complete_objects(buffer: bytearray, start: int) -> int | None:
    """The position of the last comma between two of the objects that begin at `start`."""
    depth, measured_at = 0, start
    found = len(buffer) - 1
    while (found := buffer.rfind(_BETWEEN_OBJECTS, start, found)) >= 0:
        if buffer[found + len(_BETWEEN_OBJECTS)] in _AFTER_A_STRING:
            continue  # the quote may close a string whose text ends with these characters
        comma = found + 1
        if comma > measured_at:
            depth = _open_braces(buffer[start:comma])
        else:
            depth -= _open_braces(buffer[comma:measured_at])
        if depth == 0:
            return comma
        measured_at = comma
    return None


def _open_braces(text: bytearray) -> int:
    """How many more objects the text opens than it closes. It must begin and end outside a string."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, _NEITHER_QUOTE_NOR_BRACE).replace(b'""', b"")
    braces = b"".join(marks.split(b'"')[::2])
    return braces.count(b"{") - braces.count(b"}")
