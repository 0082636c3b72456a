"""Fakes for the disk, the cipher and the broker."""

import heapq
import itertools
import random
import struct
from collections.abc import Iterable

from proto.errors import ProtocolError
from proto.items import Item, Key, KindInfo, ObjectVersion
from proto.limits import MAX_TRANSFERS
from proto.messages import Part
from proto.sync.changes import Changes

_RECORD = struct.Struct("!II")


class InvariantViolation(AssertionError):
    """The protocol broke an invariant."""


class Disk:
    def __init__(self) -> None:
        self.items: dict[Key, Item] = {}
        self.described: dict[str, KindInfo] = {}
        self.synced = False
        self.parts: dict[bytes, bytes] = {}  # by transfer

    def copy(self) -> "Disk":
        other = type(self)()
        other.items, other.described, other.synced = dict(self.items), dict(self.described), self.synced
        other.parts = dict(self.parts)
        return other

    def sizes(self) -> dict[bytes, int]:
        return {transfer: len(data) for transfer, data in self.parts.items()}

    def read(self, transfer: bytes) -> bytes:
        return self.parts.get(transfer, b"")

    def write(self, part: Part) -> None:
        if part.offset > len(self.read(part.transfer)):
            return
        self.parts[part.transfer] = self.read(part.transfer)[: part.offset] + part.data
        if len(self.parts) > MAX_TRANSFERS:
            raise InvariantViolation("the edge was made to keep too many transfers")

    def discard(self, transfers: Iterable[bytes]) -> None:
        for transfer in transfers:
            self.parts.pop(transfer, None)

    def kinds(self) -> Iterable[KindInfo]:
        return self.described.values()

    def object_versions(self, kind: str) -> Iterable[tuple[Key, ObjectVersion]]:
        return [(key, item.object_version) for key, item in self.items.items() if key.kind == kind]

    def body(self, key: Key) -> bytes | None:
        return self.items[key].body if key in self.items else None

    def apply(self, changes: Changes) -> None:
        self.described.update((info.kind, info) for info in changes.kinds)
        self.items.update((item.key, item) for item in changes.puts)
        for key, uid in changes.removals:
            if key in self.items and self.items[key].object_version.uid == uid:
                del self.items[key]
        for kind in changes.retired:
            if not self.object_versions(kind):
                del self.described[kind]
        self.synced |= changes.unloaded is not None


class CountingCipher:
    """Does not encrypt, but fails as TLS does on a record that is lost, repeated or out of order."""

    def __init__(self, nonce: bytes | None = None) -> None:
        """The cloud's end has a nonce, which the edge must echo: as in TLS, a handshake cannot be replayed."""
        self._nonce = nonce
        self._unread = b""
        self._sent = self._received = self._flights = 0

    def handshake(self, flight: bytes) -> bytes:
        self._flights += 1
        if self._nonce is None:
            return flight or b"hello"
        if self._flights == 1:
            return self._nonce
        if not flight.startswith(self._nonce):
            raise ProtocolError("bad flight")
        self._unread = flight[len(self._nonce) :]
        return b""

    def alert(self) -> bytes:
        return b""

    def peer_certificate(self) -> bytes:
        return b""

    def encrypt(self, plain: bytes) -> bytes:
        self._sent += 1
        return _RECORD.pack(self._sent, len(plain)) + plain

    def decrypt(self, records: bytes) -> bytes:
        record, self._unread = self._unread + records, b""
        self._received += 1
        number, length = _RECORD.unpack_from(record)
        if length != len(record) - _RECORD.size:
            raise ProtocolError("not a record")  # as when an altered frame passes for an alert
        if number != self._received:
            raise InvariantViolation("the cipher was given a record out of order")
        return record[_RECORD.size :]


class Pipe:
    """One direction through the broker."""

    def __init__(self, rng: random.Random) -> None:
        self.loss = self.repeat = self.reorder = self.alter = 0.0
        self.delay_seconds = 0.01
        self.bytes_per_second = 1e9
        self.overhead_bytes = 0  # that each frame takes besides its own, for MQTT and TLS
        self.burst_bytes = 0  # that pass at once after a pause, as through a token bucket
        self.bytes_sent = 0
        self.bytes_delivered = 0
        self.cut = False
        self._rng = rng
        self._free_at = 0.0
        self._order = itertools.count()
        self._frames: list[tuple[float, int, bytes]] = []

    @property
    def next_at(self) -> float:
        return self._frames[0][0] if self._frames else float("inf")

    def clear_faults(self) -> None:
        self.loss = self.repeat = self.reorder = self.alter = 0.0
        self.cut = False

    def drop_connection(self, now: float) -> None:
        """Whatever is on its way or queued at the broker is lost."""
        self._frames, self._free_at = [], now

    def send(self, frame: bytes, now: float) -> None:
        rng = self._rng
        self.bytes_sent += len(frame)
        self._free_at = (
            max(self._free_at, now - self.burst_bytes / self.bytes_per_second)
            + (len(frame) + self.overhead_bytes) / self.bytes_per_second
        )
        at = max(self._free_at, now) + self.delay_seconds
        if self.cut or rng.random() < self.loss:
            return
        if rng.random() < self.alter and frame[1] >= 6:
            place = rng.randrange(len(frame))
            self._put(at, frame[:place] + bytes([frame[place] ^ rng.randint(1, 255)]) + frame[place + 1 :])
        if rng.random() < self.repeat:
            self._put(at + rng.expovariate(0.2), frame)
        self._put(at + (rng.expovariate(1.0) if rng.random() < self.reorder else 0), frame)

    def take(self) -> bytes:
        frame = heapq.heappop(self._frames)[2]
        self.bytes_delivered += len(frame) + self.overhead_bytes
        return frame

    def _put(self, at: float, frame: bytes) -> None:
        heapq.heappush(self._frames, (at, next(self._order), frame))
