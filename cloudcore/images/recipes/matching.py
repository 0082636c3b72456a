"""Finds, for each piece of the new tar, the same or similar bytes in a base."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from cloudcore.images.recipes.index import Chunk, Entry
from cloudcore.images.recipes.paths import similar_paths
from proto.images.recipe import Range

K = TypeVar("K")

_MAX_NAMESAKES = 64  # entries with a similar path, of which the one closest in size is taken


class Place(NamedTuple):
    """An offset in a base, and the entry that it belongs to. A guess may lie outside that entry."""

    base: int
    entry: Entry
    offset: int

    def moved(self, distance: int) -> "Place":
        return Place(self.base, self.entry, self.offset + distance)

    def starts(self, chunk: Chunk) -> bool:
        """Whether an equal chunk starts here."""
        number = bisect.bisect_left(self.entry.chunks, self.offset, key=lambda own: own.offset)
        found = self.entry.chunks[number : number + 1]
        return any((own.offset, own.digest) == (self.offset, chunk.digest) for own in found)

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
    """Of several matches it takes the one in the earliest base.

    It keeps only what the target asks for, so its memory does not grow with the number of bases.
    """

    def __init__(self, target: Sequence[Entry]) -> None:
        self._by_path: dict[bytes, Place | None] = {entry.path: None for entry in target}
        self._by_digest: dict[bytes, Place | None] = {chunk.digest: None for chunk in _chunks(target)}
        self._by_head: dict[int, Place | None] = {chunk.head: None for chunk in _chunks(target)}
        self._by_similar_path: dict[bytes, list[Place]] = {}
        self._base_count = 0

    def add_base(self, entries: Sequence[Entry]) -> None:
        base = self._base_count
        self._base_count += 1
        # How a file starts says more about its type than about the file, and so does a head that is repeated.
        heads = Counter(chunk.head for entry in entries for chunk in entry.chunks[1:])
        for entry in entries:
            _keep_first(self._by_path, entry.path, Place(base, entry, entry.start))
            for number, chunk in enumerate(entry.chunks):
                place = Place(base, entry, chunk.offset)
                _keep_first(self._by_digest, chunk.digest, place)
                if number and heads[chunk.head] == 1:
                    _keep_first(self._by_head, chunk.head, place)
        wanted = {key for path, place in self._by_path.items() if not place for key in similar_paths(path)}
        for entry in entries if wanted else ():
            for key in wanted.intersection(similar_paths(entry.path)):
                if len(places := self._by_similar_path.setdefault(key, [])) < _MAX_NAMESAKES:
                    places.append(Place(base, entry, entry.start))

    def pieces(self, entry: Entry) -> Iterator[Piece]:
        """They cover the entry, in order."""
        old = self._older_version(entry)
        if header_bytes := entry.content - entry.start:
            yield Piece(header_bytes, old, same=bool(old and old.entry.header_digest == entry.header_digest))
        expected = old and Place(old.base, old.entry, old.entry.content)
        for chunk in entry.chunks:
            piece = self._match(chunk, expected)
            yield piece
            # A chunk that another file also has, such as one of zeros, does not say where this file goes on.
            if not old or (piece.old and piece.old.entry is old.entry):
                expected = piece.old
            expected = expected and expected.moved(chunk.length)

    def _match(self, chunk: Chunk, expected: Place | None) -> Piece:
        """The expected place comes first, so that repeated content continues one range."""
        if expected and expected.starts(chunk):
            return Piece(chunk.length, expected, same=True)
        if place := self._by_digest[chunk.digest]:
            return Piece(chunk.length, place, same=True)
        return Piece(chunk.length, self._by_head[chunk.head] or expected)

    def _older_version(self, entry: Entry) -> Place | None:
        """The start of the entry with the same path, or with the same first chunk, or with a similar path."""
        if place := self._by_path[entry.path]:
            return place
        if entry.chunks and (place := self._by_digest[entry.chunks[0].digest]):
            return Place(place.base, place.entry, place.entry.start)
        for key in similar_paths(entry.path):
            if places := self._by_similar_path.get(key):
                return min(places, key=lambda place: abs(_size(place.entry) - _size(entry)))
        return None


def _keep_first(wanted: dict[K, Place | None], key: K, place: Place) -> None:
    if key in wanted and not wanted[key]:
        wanted[key] = place


def _chunks(entries: Sequence[Entry]) -> Iterator[Chunk]:
    return (chunk for entry in entries for chunk in entry.chunks)


def _size(entry: Entry) -> int:
    return entry.end - entry.start
