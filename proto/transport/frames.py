"""Frames: the payload of one MQTT message.

TLS ends a session at the first altered record, and any client of the broker can send one. So the frames of an
open session are sealed with a MAC, and forgeries are dropped before TLS sees them.
"""

import hmac
import struct
from enum import IntEnum
from typing import NamedTuple

from proto.errors import BadFrame
from proto.limits import KIB, MAX_FRAME_BYTES

FRAME_VERSION = 1
SESSION_ID_BYTES = 8
NO_SESSION = bytes(SESSION_ID_BYTES)
FRAME_KEY_BYTES = 32

_HEADER = struct.Struct("!BB8s")  # version, type, session
_STATE = struct.Struct("!IIII")
_INDEX = struct.Struct("!I")
_MAC_BYTES = 8
_MAX_HANDSHAKE_BYTES = 16 * KIB
SEAL_OVERHEAD_BYTES = _HEADER.size + _STATE.size + _INDEX.size + _MAC_BYTES


class FrameType(IntEnum):
    HELLO = 1  # up: the first flight of the TLS handshake
    ACCEPT = 2  # down: the second
    FINISH = 3  # up: the third, and the Hello message
    ALERT = 4  # down: the TLS alert that refused a FINISH
    RESET = 5  # the session is unknown; with no session id, the sender has connected or disconnected
    SEALED = 6
    SEALED_URGENT = 7  # to be acked at once


_TYPES = {int(kind): kind for kind in FrameType}


class Frame(NamedTuple):
    type: FrameType
    session: bytes
    payload: bytes = b""

    @property
    def sealed(self) -> bool:
        return self.type >= FrameType.SEALED

    def encode(self) -> bytes:
        return _HEADER.pack(FRAME_VERSION, self.type, self.session) + self.payload


class Segment(NamedTuple):
    """The content of a sealed frame. Without a piece it is a bare ack or, if urgent, a probe."""

    number: int  # of this frame; never repeated, even when its piece is
    seen: int  # the highest number received
    expected: int  # every piece before this index has been received
    sack: int  # selective acks: bit n is set if piece `expected + 1 + n` has been received. Or a clock
    urgent: bool
    position: int = 0  # of the piece among all
    piece: bytes = b""


def parse(data: bytes) -> Frame:
    if len(data) > MAX_FRAME_BYTES:
        raise BadFrame("oversized")
    if data and data[0] != FRAME_VERSION:
        raise BadFrame("unknown-version")
    if len(data) < _HEADER.size:
        raise BadFrame("truncated")
    if data[1] not in _TYPES:
        raise BadFrame("unknown-type")
    frame = Frame(_TYPES[data[1]], data[2 : _HEADER.size], data[_HEADER.size :])
    if frame.sealed and len(frame.payload) < _STATE.size + _MAC_BYTES:
        raise BadFrame("truncated")
    if not frame.sealed and len(data) > _MAX_HANDSHAKE_BYTES:
        raise BadFrame("oversized")
    return frame


class FrameSealer:
    """Adds and checks an HMAC-SHA256 over a whole frame.

    Each direction has its own, so a frame cannot be reflected to its sender.
    """

    def __init__(self, session: bytes, key: bytes, direction: bytes) -> None:
        self._session = session
        self._keyed = hmac.new(key, direction, "sha256")

    def seal(self, segment: Segment) -> bytes:
        kind = FrameType.SEALED_URGENT if segment.urgent else FrameType.SEALED
        data = _HEADER.pack(FRAME_VERSION, kind, self._session) + _STATE.pack(*segment[:4])
        if segment.piece:
            data += _INDEX.pack(segment.position) + segment.piece
        return data + self._mac(data)

    def unseal(self, frame: Frame) -> Segment:
        data = frame.payload[:-_MAC_BYTES]
        header = _HEADER.pack(FRAME_VERSION, frame.type, frame.session)
        if not hmac.compare_digest(self._mac(header + data), frame.payload[-_MAC_BYTES:]):
            raise BadFrame("forged")
        number, seen, expected, sack = _STATE.unpack_from(data)
        urgent = frame.type is FrameType.SEALED_URGENT
        if len(data) == _STATE.size:
            return Segment(number, seen, expected, sack, urgent)
        start = _STATE.size + _INDEX.size
        if len(data) <= start:
            raise BadFrame("truncated")
        (index,) = _INDEX.unpack_from(data, _STATE.size)
        return Segment(number, seen, expected, sack, urgent, index, data[start:])

    def _mac(self, data: bytes) -> bytes:
        mac = self._keyed.copy()
        mac.update(data)
        return mac.digest()[:_MAC_BYTES]
