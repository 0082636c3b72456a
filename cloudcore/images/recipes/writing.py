"""Groups the pieces of a tar into a recipe's operations.

A long run of unchanged bytes is a copy. All between two copies goes in zstd frames, each against the older versions
of its pieces. zstd then spends a few bytes on a header with a new timestamp, and on the small file after it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import zstandard

from cloudcore.images.recipes.index import PlainLayer, read_index
from cloudcore.images.recipes.matching import Matcher, Piece
from proto.images.recipe import (
    MAX_DICTIONARY_BYTES,
    MAX_RANGES,
    MAX_SEGMENT_BYTES,
    Range,
    Segment,
    pack_operation,
    pack_start,
)
from proto.limits import KIB

_LEVEL = 9
_MIN_COPY_BYTES = 64 * KIB  # a copy ends a frame, and the next one starts without its statistics
_MIN_MARGIN_BYTES = 64 * KIB


def write_recipe(target: PlainLayer, bases: Sequence[PlainLayer], out: Path) -> None:
    """The recipe numbers the bases in this order. Raises ValueError or OSError."""
    entries = read_index(target)
    matcher = Matcher(entries)
    for base in bases:
        matcher.add_base(read_index(base))
    pieces = (piece for entry in entries for piece in matcher.pieces(entry))
    tar_bytes = target.tar.stat().st_size
    with ExitStack() as stack:
        tar, *old = (stack.enter_context(layer.tar.open("rb")) for layer in (target, *bases))
        recipe = stack.enter_context(out.open("wb"))
        recipe.write(pack_start(tar_bytes))
        offset = 0
        for group in _groups(pieces):
            if isinstance(group, Range):
                recipe.write(pack_operation(group))
                offset += group.length
                continue
            data = _read(tar, offset, sum(piece.length for piece in group))
            ranges = _dictionary_ranges(group, len(data))
            dictionary = b"".join(_read(old[part.base], part.offset, part.length) for part in ranges)
            recipe.write(pack_operation(Segment(ranges, _frame(data, dictionary))))
            offset += len(data)
    if offset != tar_bytes:
        raise ValueError(f"the index of {target.diff_id} is not that of its tar")


def _groups(pieces: Iterable[Piece]) -> Iterator[Range | list[Piece]]:
    """Copies, and the pieces of each frame."""
    group: list[Piece] = []
    group_bytes = 0
    for item in _with_copies(pieces):
        full = group_bytes + item.length > MAX_SEGMENT_BYTES or len(group) == MAX_RANGES
        if group and (isinstance(item, Range) or full):
            yield group
            group, group_bytes = [], 0
        if isinstance(item, Range):
            yield item
        else:
            group.append(item)
            group_bytes += item.length
    if group:
        yield group


def _with_copies(pieces: Iterable[Piece]) -> Iterator[Range | Piece]:
    """Replaces each long run of pieces that a base has in the same order."""
    run: list[Piece] = []
    copy = Range(0, 0, 0)
    for piece in itertools.chain(pieces, [None]):
        old = piece.old if piece and piece.same else None
        if not old or (old.base, old.offset) != (copy.base, copy.end):
            yield from [copy] if copy.length >= _MIN_COPY_BYTES else run
            run, copy = [], Range(old.base, old.offset, 0) if old else Range(0, 0, 0)
        if piece and old:
            run.append(piece)
            copy = copy._replace(length=copy.length + piece.length)
        elif piece:
            yield piece


def _dictionary_ranges(pieces: list[Piece], size_bytes: int) -> list[Range]:
    """The pieces' older versions, with as wide a margin as fits. With no margin they are no larger than the frame."""
    margin = max(size_bytes, _MIN_MARGIN_BYTES)
    while True:
        ranges = _union(
            piece.old.around(piece.length, 0 if piece.same else margin) for piece in pieces if piece.old
        )
        if sum(part.length for part in ranges) <= MAX_DICTIONARY_BYTES:
            return ranges
        margin //= 2


def _union(ranges: Iterable[Range]) -> list[Range]:
    joined: list[Range] = []
    for part in sorted(ranges):
        if joined and (last := joined[-1]).base == part.base and part.offset <= last.end:
            joined[-1] = last._replace(length=max(last.end, part.end) - last.offset)
        else:
            joined.append(part)
    return joined


def _frame(data: bytes, dictionary: bytes) -> bytes:
    # The level's own window and tables would reach only the end of a large dictionary.
    reach = max((len(dictionary) + len(data) - 1).bit_length(), 10)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL,
        source_size=len(data),
        dict_size=len(dictionary),
        window_log=reach,
        hash_log=reach,
        chain_log=reach,
    )
    content = zstandard.ZstdCompressionDict(dictionary, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    return zstandard.ZstdCompressor(dict_data=content, compression_params=parameters).compress(data)


def _read(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    if len(data := file.read(length)) < length:
        raise ValueError("a layer is shorter than its index says")
    return data
