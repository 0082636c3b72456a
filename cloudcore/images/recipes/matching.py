"""Finds, for each piece of the new tar, the same or similar bytes in a base."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cloudcore.images.recipes.index import Chunk, Entry
from cloudcore.images.recipes.paths import path_keys
from proto.images.recipe import Range

_MAX_NAMESAKES = 64  # entries with a similar path, of which the one closest in size is taken


class Place(NamedTuple):
    """An offset in a base, and the entry that it belongs to. A guess may lie outside that entry."""

    base: int
    entry: Entry
    offset: int

    def moved(self, distance: int) -> "Place":
        return Place(self.base, self.entry, self.offset + distance)

    def around(self, length: int, margin: int) -> Range:
        """`length` bytes here and `margin` on each side, as far as the entry has them."""
        offset = max(min(self.offset, self.entry.end - length), self.entry.start)
        start = max(offset - margin, self.entry.start)
        return Range(self.base, start, min(offset + length + margin, self.entry.end) - start)


class Piece(NamedTuple):
    """An entry's headers, or a chunk. `old` is where the same bytes are if `same`, and else similar ones."""

    length: int
    old: Place | None
    same: bool = False


class Matcher:
    """Of several matches it takes the one in the earliest base."""

    def __init__(self, bases: Sequence[list[Entry]]) -> None:
        self._by_path: dict[bytes, list[Place]] = {}
        self._by_digest: dict[bytes, Place] = {}
        self._by_head: dict[int, Place | None] = {}  # None if chunks of one base share the head
        for base, entries in enumerate(bases):
            for entry in entries:
                self._add(Place(base, entry, entry.start))

    def _add(self, start: Place) -> None:
        for key in path_keys(start.entry.path):
            if len(places := self._by_path.setdefault(key, [])) < _MAX_NAMESAKES:
                places.append(start)
        for number, chunk in enumerate(start.entry.chunks):
            place = Place(start.base, start.entry, chunk.offset)
            self._by_digest.setdefault(chunk.digest, place)
            if number:  # how a file starts says more about its type than about the file
                first = self._by_head.setdefault(chunk.head, place)
                if first and first is not place and first.base == place.base:
                    self._by_head[chunk.head] = None

    def pieces(self, entry: Entry) -> Iterator[Piece]:
        """They cover the entry, in order."""
        old = self._older_version(entry)
        if entry.content > entry.start:
            yield Piece(
                entry.content - entry.start, old, bool(old and old.entry.header_digest == entry.header_digest)
            )
        old_chunks = old.entry.chunks if old else ()
        at_offset = {chunk.offset: chunk.digest for chunk in old_chunks}
        expected = old and Place(old.base, old.entry, old.entry.content)
        for chunk in entry.chunks:
            # The expected place comes first, so that repeated content continues one range.
            if (
                old
                and expected
                and expected.entry is old.entry
                and at_offset.get(expected.offset) == chunk.digest
            ):
                piece = Piece(chunk.length, expected, same=True)
            else:
                piece = self._elsewhere(chunk, expected)
            yield piece
            expected = piece.old and piece.old.moved(chunk.length)

    def _elsewhere(self, chunk: Chunk, expected: Place | None) -> Piece:
        if place := self._by_digest.get(chunk.digest):
            return Piece(chunk.length, place, same=True)
        return Piece(chunk.length, self._by_head.get(chunk.head) or expected)

    def _older_version(self, entry: Entry) -> Place | None:
        """The start of the entry with the same path, or with the same first chunk, or with a similar path."""
        same_path, *similar_paths = path_keys(entry.path)
        if places := self._by_path.get(same_path):
            return places[0]
        if entry.chunks and (place := self._by_digest.get(entry.chunks[0].digest)):
            return Place(place.base, place.entry, place.entry.start)
        for key in similar_paths:
            if places := self._by_path.get(key):
                return min(places, key=lambda place: abs(_size(place.entry) - _size(entry)))
        return None


def _size(entry: Entry) -> int:
    return entry.end - entry.start
