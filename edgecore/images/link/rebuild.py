"""Rebuilds a layer's tar from a recipe and its bases. It reads no tar header, so no path or link has any effect."""

import functools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from edgecore.images.link.base_file import FRAME_BYTES, BaseFile
from proto.compression import decompress
from proto.images.recipe import MAX_SEGMENT_BYTES, Range, Segment, read_operations

_CACHED_FRAMES = 8  # of all bases together


def rebuilt_chunks(recipe: BinaryIO, bases: Sequence[BaseFile], tar_bytes: int) -> Iterator[bytes]:
    """Exactly `tar_bytes` bytes, whose `diff_id` the caller checks. Blocks, and raises ValueError or DamagedBase."""
    frame = functools.lru_cache(_CACHED_FRAMES)(BaseFile.frame)

    def read(wanted: Range) -> Iterator[bytes]:
        for number in range(wanted.offset // FRAME_BYTES, (wanted.end - 1) // FRAME_BYTES + 1):
            start = number * FRAME_BYTES
            yield frame(bases[wanted.base], number)[max(wanted.offset - start, 0) : wanted.end - start]

    def unpack(segment: Segment) -> bytes:
        # Even an empty dictionary is passed: with none, `decompress` shares its state with the event loop's thread.
        dictionary = b"".join(chunk for part in segment.dictionary for chunk in read(part))
        try:
            return decompress(segment.frame, dictionary, max_bytes=MAX_SEGMENT_BYTES)
        except ValueError as error:
            raise ValueError(f"a frame of the recipe cannot be decompressed: {error}") from None

    for operation in read_operations(recipe, [base.tar_bytes for base in bases], tar_bytes):
        if isinstance(operation, Range):
            yield from read(operation)
        else:
            yield unpack(operation)
