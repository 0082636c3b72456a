"""The subset of protobuf that the calls to a runtime need: strings, integers and nested messages.

A few dozen fields do not justify generated code and the protobuf library in a device's memory. Unknown fields are
skipped, so a newer runtime may add any.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED_64: 8, _FIXED_32: 4}

Value = str | bytes | int


def encode(fields: Mapping[int, Value | list[str] | list[bytes]]) -> bytes:
    """A message from its values by field number. A nested message is given already encoded, and a list repeats."""
    parts = []
    for number, given in fields.items():
        values: Sequence[Value] = given if isinstance(given, list) else [given]
        for value in filter(None, values):
            if isinstance(value, int):
                parts += [_varint(number << 3 | _VARINT), _varint(value)]
            else:
                body = value.encode(errors="replace") if isinstance(value, str) else value
                parts += [_varint(number << 3 | _SIZED), _varint(len(body)), body]
    return b"".join(parts)


def map_entries(texts: Mapping[str, str]) -> list[bytes]:
    return [encode({1: key, 2: value}) for key, value in texts.items()]


class ProtobufMessage:
    """A decoded message, in which an absent field reads as empty. Raises ValueError for broken bytes."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._bodies: defaultdict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _read_varint(data, at)
            number, form = key >> 3, key & 7
            if form == _VARINT:
                self._numbers[number], at = _read_varint(data, at)
            elif form == _SIZED:
                size_bytes, at = _read_varint(data, at)
                self._bodies[number].append(data[at : at + size_bytes])
                at += size_bytes
            elif form in _FIXED_BYTES:
                at += _FIXED_BYTES[form]
            else:
                raise ValueError(f"a field has the unknown form {form}")
        if at > len(data):
            raise ValueError("a field is cut short")

    def integer(self, number: int) -> int:
        return self._numbers.get(number, 0)

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def texts(self, number: int) -> list[str]:
        return [body.decode(errors="replace") for body in self._bodies[number]]

    def text_map(self, number: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.messages(number)}

    def bodies(self, number: int) -> list[bytes]:
        return self._bodies[number]

    def message(self, number: int) -> "ProtobufMessage":
        return ProtobufMessage(b"".join(self._bodies[number]))

    def messages(self, number: int) -> list["ProtobufMessage"]:
        return [ProtobufMessage(body) for body in self._bodies[number]]


def _varint(value: int) -> bytes:
    septets = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(septet | 0x80 for septet in septets[:-1]), septets[-1]])


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number does not end")
