"""The recipe format: how a layer's tar is rebuilt from byte ranges of bases. docs/design/recipes.md has the reasons.

A recipe is a MessagePack stream of integers and binaries. It has no arrays or maps, so no value can be larger than
the Unpacker's buffer. Each operation appends to the tar:

    FORMAT tar_bytes                            once, at the start
    COPY   base offset length                   these bytes of a base
    PATCH  count (base offset length)... frame  a zstd frame whose dictionary is these ranges, joined
    DATA   frame                                a zstd frame
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, BinaryIO, NamedTuple

import msgpack

from proto.compression import unpacked_bytes
from proto.limits import KIB, MIB

FORMAT = 1
MAX_SEGMENT_BYTES = 4 * MIB  # that one frame unpacks to
MAX_DICTIONARY_BYTES = 12 * MIB
MAX_RANGES = 16 * KIB  # in one dictionary
_MAX_FRAME_BYTES = MAX_SEGMENT_BYTES + 64 * KIB  # zstd adds a little to data that it cannot compress
_READ_BYTES = 64 * KIB


class _Code(IntEnum):
    COPY = 1
    PATCH = 2
    DATA = 3


class Range(NamedTuple):
    """Bytes of a base's tar. `base` is a position in `PlannedLayer.bases`. As an operation, it is a copy."""

    base: int
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class Segment(NamedTuple):
    """A zstd frame that declares its size. Without a dictionary it is new data."""

    dictionary: Sequence[Range]
    frame: bytes


Operation = Range | Segment


def pack_start(tar_bytes: int) -> bytes:
    return _pack(FORMAT, tar_bytes)


def pack_operation(operation: Operation) -> bytes:
    if isinstance(operation, Range):
        return _pack(_Code.COPY, *operation)
    if not operation.dictionary:
        return _pack(_Code.DATA, operation.frame)
    numbers = (number for part in operation.dictionary for number in part)
    return _pack(_Code.PATCH, len(operation.dictionary), *numbers, operation.frame)


def _pack(*values: int | bytes) -> bytes:
    return b"".join(map(msgpack.Packer().pack, values))


def read_operations(recipe: BinaryIO, base_bytes: Sequence[int], tar_bytes: int) -> Iterator[Operation]:
    """Yields only operations that are within the limits, the bases and `tar_bytes`. Raises ValueError."""
    reader = _Reader(recipe, base_bytes)
    if (found := reader.number()) != FORMAT:
        raise ValueError(f"the recipe has format {found}, and this release reads format {FORMAT}")
    if (stated := reader.number()) != tar_bytes:
        raise ValueError(f"the recipe states a size of {stated} bytes, and the layer has {tar_bytes}")
    left = tar_bytes
    while left:
        operation = reader.operation()
        left -= _output_bytes(operation)
        if left < 0:
            raise ValueError(f"the recipe unpacks past its stated size of {tar_bytes} bytes")
        yield operation
    if reader.has_more():
        raise ValueError(f"the recipe goes on past its stated size of {tar_bytes} bytes")


def _output_bytes(operation: Operation) -> int:
    if isinstance(operation, Range):
        return operation.length
    if size_bytes := unpacked_bytes(operation.frame, max_bytes=MAX_SEGMENT_BYTES):
        return size_bytes
    raise ValueError(f"a frame of the recipe declares no size, or more than {MAX_SEGMENT_BYTES // MIB} MiB")


class _Reader:
    def __init__(self, recipe: BinaryIO, base_bytes: Sequence[int]) -> None:
        self._base_bytes = base_bytes
        self._unpacker = msgpack.Unpacker(
            recipe,
            read_size=_READ_BYTES,
            max_buffer_size=_MAX_FRAME_BYTES + _READ_BYTES,
            max_bin_len=_MAX_FRAME_BYTES,
            max_str_len=0,
            max_array_len=0,
            max_map_len=0,
            max_ext_len=0,
        )

    def operation(self) -> Operation:
        match self.number():
            case _Code.COPY:
                return self._range()
            case _Code.PATCH:
                return Segment(self._dictionary(), self._frame())
            case _Code.DATA:
                return Segment((), self._frame())
            case code:
                raise ValueError(f"the recipe has the unknown operation {code}")

    def number(self) -> int:
        value = self._value()
        if type(value) is not int or value < 0:
            raise ValueError("the recipe has something else where a number must be")
        return value

    def has_more(self) -> bool:
        return bool(self._unpacker.read_bytes(1))

    def _frame(self) -> bytes:
        value = self._value()
        if not isinstance(value, bytes):
            raise ValueError("the recipe has something else where a frame must be")
        return value

    def _range(self) -> Range:
        found = Range(self.number(), self.number(), self.number())
        if found.base >= len(self._base_bytes) or found.end > self._base_bytes[found.base]:
            raise ValueError("the recipe points outside its bases")
        if not found.length:
            raise ValueError("the recipe has an empty range")
        return found

    def _dictionary(self) -> list[Range]:
        if (count := self.number()) > MAX_RANGES:
            raise ValueError(f"a dictionary of the recipe has more than {MAX_RANGES} ranges")
        ranges = [self._range() for _ in range(count)]
        if sum(part.length for part in ranges) > MAX_DICTIONARY_BYTES:
            raise ValueError(f"a dictionary of the recipe is larger than {MAX_DICTIONARY_BYTES // MIB} MiB")
        return ranges

    def _value(self) -> Any:
        try:
            return self._unpacker.unpack()
        except msgpack.OutOfData:
            raise ValueError("the recipe ends short of its stated size") from None
        except (msgpack.UnpackException, ValueError):
            raise ValueError("the recipe has a value that is malformed or too large") from None
