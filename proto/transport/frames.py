"""Frames: the payload of one MQTT message.

TLS ends a session at the first altered record, and any client of the broker can send one. So the frames of an
open session are sealed with a MAC, and forgeries are dropped before TLS sees them.
"""

import hmac
import struct
from enum import IntEnum

import msgspec

from proto.errors import BadFrame
from proto.limits import KIB, MAX_FRAME_BYTES

FRAME_VERSION = 1
SESSION_ID_BYTES = 8
NO_SESSION = bytes(SESSION_ID_BYTES)
FRAME_KEY_BYTES = 32

_HEADER = struct.Struct("!BB8s")  # version, type, session
_SEALED_START = struct.Struct("!BB8sIIII")  # the header, and the numbers of `Segment`
_PIECE_START = struct.Struct("!BB8sIIIII")  # the same, and the piece's position
_MAC_BYTES = 8
_MAX_HANDSHAKE_BYTES = 16 * KIB
SEAL_OVERHEAD_BYTES = _PIECE_START.size + _MAC_BYTES


class FrameType(IntEnum):
    HELLO = 1  # up: the first flight of the TLS handshake
    ACCEPT = 2  # down: the second
    FINISH = 3  # up: the third, and the Hello message
    ALERT = 4  # down: the TLS alert that refused a FINISH
    RESET = 5  # the session is unknown; with no session id, the sender has connected or disconnected
    SEALED = 6
    SEALED_URGENT = 7  # to be acked at once


_TYPES = {int(kind): kind for kind in FrameType}
_SEALED, _SEALED_URGENT = FrameType.SEALED, FrameType.SEALED_URGENT  # an enum is slow to look a member up


class Frame(msgspec.Struct, frozen=True, gc=False):
    type: FrameType
    session: bytes
    payload: bytes = b""

    @property
    def sealed(self) -> bool:
        return self.type >= _SEALED

    def encode(self) -> bytes:
        return _HEADER.pack(FRAME_VERSION, self.type, self.session) + self.payload


class Segment(msgspec.Struct, frozen=True, gc=False):
    """The content of a sealed frame. Without a piece it is a bare ack or, if urgent, a probe."""

    number: int  # of this frame; never repeated, even when its piece is
    seen: int  # the highest number received
    expected: int  # every piece before this index has been received
    sack: int  # selective acks: bit n is set if piece `expected + 1 + n` has been received. Or a clock
    urgent: bool
    position: int = 0  # of the piece among all
    piece: bytes = b""


def parse(data: bytes) -> Frame:
    size_bytes = len(data)
    if size_bytes > MAX_FRAME_BYTES:
        raise BadFrame("oversized")
    if data and data[0] != FRAME_VERSION:
        raise BadFrame("unknown-version")
    if size_bytes < _HEADER.size:
        raise BadFrame("truncated")
    if (kind := _TYPES.get(data[1])) is None:
        raise BadFrame("unknown-type")
    if kind >= _SEALED:
        if size_bytes < _SEALED_START.size + _MAC_BYTES:
            raise BadFrame("truncated")
    elif size_bytes > _MAX_HANDSHAKE_BYTES:
        raise BadFrame("oversized")
    return Frame(kind, data[2 : _HEADER.size], data[_HEADER.size :])


class FrameSealer:
    """Adds and checks an HMAC-SHA256 over a whole frame.

    Each direction has its own, so a frame cannot be reflected to its sender.
    """

    __slots__ = ("_keyed", "_session")

    def __init__(self, session: bytes, key: bytes, direction: bytes) -> None:
        self._session = session
        self._keyed = hmac.new(key, direction, "sha256")

    def seal(self, segment: Segment) -> bytes:
        kind = _SEALED_URGENT if segment.urgent else _SEALED
        start = (
            FRAME_VERSION,
            kind,
            self._session,
            segment.number,
            segment.seen,
            segment.expected,
            segment.sack,
        )
        piece = segment.piece
        head = _PIECE_START.pack(*start, segment.position) if piece else _SEALED_START.pack(*start)
        return b"".join((head, piece, self._mac(head, piece)))

    def unseal(self, frame: Frame) -> Segment:
        payload = frame.payload
        split = min(_PIECE_START.size - _HEADER.size, len(payload) - _MAC_BYTES)
        head = _HEADER.pack(FRAME_VERSION, frame.type, frame.session) + payload[:split]
        piece = payload[split:-_MAC_BYTES]
        if not hmac.compare_digest(self._mac(head, piece), payload[-_MAC_BYTES:]):
            raise BadFrame("forged")
        urgent = frame.type is _SEALED_URGENT
        if piece:
            _, _, _, number, seen, expected, sack, index = _PIECE_START.unpack(head)
            return Segment(number, seen, expected, sack, urgent, index, piece)
        if len(head) != _SEALED_START.size:
            raise BadFrame("truncated")
        _, _, _, number, seen, expected, sack = _SEALED_START.unpack(head)
        return Segment(number, seen, expected, sack, urgent)

    def _mac(self, head: bytes, piece: bytes) -> bytes:
        mac = self._keyed.copy()
        mac.update(head)
        if piece:
            mac.update(piece)
        return mac.digest()[:_MAC_BYTES]
