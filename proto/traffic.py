"""Estimates the IP bytes of one node's link, and splits them by cause.

A frame's content is encrypted, and it can hold several messages or a piece of one. So only handshakes, and
probes with their answers, are classified from the frame. The other frames of each direction, and their acks,
are shared among the causes in proportion to the sizes of that direction's messages.

A cause is a `Cause`, or for objects their kind, which always contains a slash.
"""

import math
from collections.abc import Callable, Container, Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from proto.images.exchange import IMAGES_SERVICE, INVENTORY_SERVICE
from proto.limits import KIB, MAX_CLOUD_STREAMS, MAX_EDGE_STREAMS, MIB
from proto.message_types import UPWARD_BYTES
from proto.messages import (
    Ack,
    Batch,
    Close,
    Health,
    Message,
    ObjectStatus,
    Reply,
    Report,
    Request,
    Status,
    StatusAnswer,
    StreamMessage,
    StreamOpen,
)
from proto.rpc import EVENTS_CALL
from proto.transport.frames import SEAL_OVERHEAD_BYTES, FrameType
from proto.work.items import is_work


class Cause(StrEnum):
    HEARTBEATS = "heartbeats"
    STATUS = "status"
    READINGS = "readings"  # the statuses of custom resources
    EVENTS = "events"
    STREAMS = "streams"
    API = "api"  # pods' requests to the API server
    IMAGES = "images"
    WORK = "work"
    CALLS = "calls"
    SESSIONS = "sessions"  # handshakes, certificates and the comparison of digests


OTHER_KINDS = "other"

_RECORD_BYTES = 16 * KIB
_RECORD_OVERHEAD_BYTES = 22  # of TLS 1.3
_SEGMENT_BYTES = 1448  # with an MTU of 1500
_PACKET_HEADER_BYTES = 52  # IPv4, and TCP with timestamps
_CHUNK_HEADER_BYTES = 6
_PIECE_OVERHEAD_BYTES = SEAL_OVERHEAD_BYTES + _RECORD_OVERHEAD_BYTES
# Pieces that complete no message may be the start of a large one. They may also be repeats, or of an unknown type.
_UNFINISHED_BYTES = range(KIB, 4 * MIB)
_UNFINISHED_SECONDS = 60
_MAX_IMAGE_STREAMS = MAX_CLOUD_STREAMS + MAX_EDGE_STREAMS
# A link of a few Mbit/s has pieces of this size. A faster one costs 1% less, and one of 64 kbit/s 8% more.
_USUAL_PIECE_BYTES = 16 * KIB
_USUAL_TOPIC_BYTES = 32
_STREAM_DATA_HEADER_BYTES = _CHUNK_HEADER_BYTES + 8
_STREAM_CONTROL_FRAMES = 4  # to open, accept and close it
_SEALED, _URGENT = int(FrameType.SEALED), int(FrameType.SEALED_URGENT)


def publish_bytes(topic_bytes: int, frame_bytes: int) -> int:
    """An MQTT PUBLISH at QoS 0: a type byte, a length in groups of 7 bits, the topic and the frame."""
    rest_bytes = 2 + topic_bytes + frame_bytes
    return 1 + (rest_bytes.bit_length() + 6) // 7 + rest_bytes


def ip_bytes(mqtt_bytes: int) -> int:
    """One MQTT message in TLS records and TCP segments, with an ack for every second segment."""
    tls_bytes = mqtt_bytes + (mqtt_bytes + _RECORD_BYTES - 1) // _RECORD_BYTES * _RECORD_OVERHEAD_BYTES
    segments = (tls_bytes + _SEGMENT_BYTES - 1) // _SEGMENT_BYTES
    return tls_bytes + (segments + (segments + 1) // 2) * _PACKET_HEADER_BYTES


@lru_cache(maxsize=256)  # a change to a fleet makes many frames of one size
def _frame_cost(topic_bytes: int, frame_bytes: int) -> tuple[int, int]:
    mqtt_bytes = publish_bytes(topic_bytes, frame_bytes)
    return mqtt_bytes, ip_bytes(mqtt_bytes)


def stream_ip_bytes(payload_bytes: int) -> int:
    """What an account will count for a stream that carries this much, with its acks and credits."""
    if payload_bytes <= 0:
        return 0

    def frame_bytes(data_bytes: int) -> int:
        return _frame_cost(
            _USUAL_TOPIC_BYTES, _PIECE_OVERHEAD_BYTES + _STREAM_DATA_HEADER_BYTES + data_bytes
        )[1]

    pieces, rest_bytes = divmod(payload_bytes, _USUAL_PIECE_BYTES)
    small_frames = (
        _STREAM_CONTROL_FRAMES + pieces // 2
    )  # an ack for every second piece, which carries any credit
    return pieces * frame_bytes(_USUAL_PIECE_BYTES) + frame_bytes(rest_bytes) + small_frames * frame_bytes(0)


class Reading(NamedTuple):
    mqtt_bytes: int
    ip_bytes: Mapping[str, int]  # by cause


class _Direction:
    """What went one way since the last reading."""

    __slots__ = ("cost_bytes", "last_shares", "message_bytes", "piece_bytes", "probing")

    def __init__(self) -> None:
        self.message_bytes: dict[str, int] = {}  # by cause
        self.piece_bytes = 0
        self.cost_bytes = 0  # IP bytes of the pieces' frames, and of the acks that came back
        self.last_shares: Mapping[str, int] = {Cause.SESSIONS: 1}  # for an ack or a repeat that comes late
        self.probing = False

    @property
    def unexplained_bytes(self) -> int:
        return self.piece_bytes - sum(self.message_bytes.values())

    def add(self, cause: str, size_bytes: int) -> None:
        if size_bytes:
            self.message_bytes[cause] = self.message_bytes.get(cause, 0) + size_bytes

    def settle(self, cost_bytes: int, totals: dict[str, int]) -> None:
        """Moves that much of the cost to `totals`."""
        shares = self.last_shares = self.message_bytes or self.last_shares
        self.cost_bytes -= cost_bytes
        left = sum(shares.values())
        for cause, share in shares.items():
            if part := cost_bytes * share // left:
                totals[cause] = totals.get(cause, 0) + part
            cost_bytes, left = cost_bytes - part, left - share


class TrafficAccount:
    """The cloud's count for one node. It outlives the node's sessions."""

    __slots__ = (
        "_alarm",
        "_alarm_bytes",
        "_batch_cause",
        "_down",
        "_events_call",
        "_image_streams",
        "_kinds",
        "_mqtt_bytes",
        "_settled",
        "_stream_bytes",
        "_unfinished_at",
        "_unfinished_bytes",
        "_up",
    )

    def __init__(self, kinds: Container[str]) -> None:
        """Only `kinds` become causes. A device can list made-up kinds, which the cloud's deletes then name."""
        self._kinds = kinds
        self._down, self._up = _Direction(), _Direction()
        self._mqtt_bytes = 0
        self._stream_bytes: dict[str, int] = {}  # by cause
        self._settled: dict[str, int] = {}  # IP bytes by cause
        self._batch_cause: str = Cause.SESSIONS  # of the latest batch
        self._events_call = -1
        self._unfinished_bytes, self._unfinished_at = 0, 0.0
        self._image_streams: dict[int, None] = {}  # their numbers, with the one used last at the end
        self._alarm: Callable[[], None] | None = None
        self._alarm_bytes = math.inf

    def set_alarm(self, after_bytes: float, alarm: Callable[[], None]) -> None:
        """Calls `alarm` once, when that many more IP bytes have moved. It replaces an earlier one."""
        self._alarm, self._alarm_bytes = alarm, after_bytes
        self._check_alarm(0)

    def _check_alarm(self, cost_bytes: int) -> None:
        self._alarm_bytes -= cost_bytes
        if self._alarm_bytes <= 0 and (alarm := self._alarm):
            self._alarm = None
            alarm()

    def on_frame(self, topic_bytes: int, frame: bytes, *, down: bool) -> None:
        size_bytes = len(frame)
        mqtt_bytes, cost_bytes = _frame_cost(topic_bytes, size_bytes)
        self._mqtt_bytes += mqtt_bytes
        if self._alarm:
            self._check_alarm(cost_bytes)
        this, reverse = (self._down, self._up) if down else (self._up, self._down)
        if size_bytes < 2 or frame[1] < _SEALED:
            self._settled[Cause.SESSIONS] = self._settled.get(Cause.SESSIONS, 0) + cost_bytes
            return
        if size_bytes > _PIECE_OVERHEAD_BYTES:
            this.piece_bytes += size_bytes - _PIECE_OVERHEAD_BYTES
            this.cost_bytes += cost_bytes
        elif frame[1] == _URGENT or reverse.probing:
            this.probing = frame[1] == _URGENT
            if not this.probing:
                cost_bytes -= (
                    _PACKET_HEADER_BYTES  # an answer comes so soon that it carries the probe's TCP ack
                )
            self._settled[Cause.HEARTBEATS] = self._settled.get(Cause.HEARTBEATS, 0) + cost_bytes
        else:
            reverse.cost_bytes += cost_bytes
        reverse.probing = False

    def on_session(self) -> None:
        """A new session starts, so no message of the last one will be finished."""
        self._settle(0, final=True)
        self._image_streams.clear()

    def on_message(self, message: Message, size_bytes: int) -> None:
        """Call it when a message is queued for the node, or has been read from it."""
        size_bytes += _CHUNK_HEADER_BYTES
        if isinstance(message, Batch):
            self._on_batch(message, size_bytes)
        elif isinstance(message, Ack):
            self._up.add(self._batch_cause, size_bytes)
        elif isinstance(message, StreamMessage):
            cause = self._cause_of_stream(message)
            self._stream_bytes[cause] = self._stream_bytes.get(cause, 0) + size_bytes
        elif isinstance(message, Close):  # either end may have sent it
            self._down.add(Cause.SESSIONS, size_bytes)
            self._up.add(Cause.SESSIONS, size_bytes)
        else:
            direction = self._up if type(message) in UPWARD_BYTES else self._down
            direction.add(self._cause_of(message), size_bytes)

    def _cause_of_stream(self, message: StreamMessage) -> Cause:
        number, images = message.stream, self._image_streams
        if number in images:
            del images[number]
        elif not (isinstance(message, StreamOpen) and message.service in (IMAGES_SERVICE, INVENTORY_SERVICE)):
            return (
                Cause.STREAMS if number % 2 else Cause.API
            )  # the node's other streams are its pods' requests
        images[number] = None
        if len(images) > _MAX_IMAGE_STREAMS:
            del images[next(iter(images))]
        return Cause.IMAGES

    def _on_batch(self, batch: Batch, size_bytes: int) -> None:
        if len(batch.puts) == 1 and not (batch.deletes or batch.part):
            self._batch_cause = self._cause_of_kind(batch.puts[0].kind)
            self._down.add(self._batch_cause, size_bytes)
            return
        by_kind: dict[str, int] = {}
        for put in batch.puts:
            by_kind[put.kind] = by_kind.get(put.kind, 0) + len(put.data) + len(put.name) + len(put.hash)
        for delete in batch.deletes:
            by_kind[delete.kind] = by_kind.get(delete.kind, 0) + len(delete.name) + len(delete.uid) + 1
        if part := batch.part:
            by_kind[part.kind] = by_kind.get(part.kind, 0) + len(part.data) + len(part.transfer)
        self._batch_cause, largest, whole = Cause.SESSIONS, 0, sum(by_kind.values())
        if not by_kind:
            self._down.add(Cause.SESSIONS, size_bytes)
        for kind, share in by_kind.items():
            cause = self._cause_of_kind(kind)
            self._down.add(cause, size_bytes * share // whole)
            if share > largest:
                self._batch_cause, largest = cause, share

    def _cause_of_kind(self, kind: str) -> str:
        return Cause.WORK if is_work(kind) else kind if kind in self._kinds else OTHER_KINDS

    def _cause_of(self, message: Message) -> str:
        if isinstance(message, Status | Health):
            return Cause.STATUS
        if isinstance(message, ObjectStatus | StatusAnswer):
            return Cause.READINGS
        if isinstance(message, Report):
            return Cause.WORK
        if isinstance(message, Request):
            if message.call != EVENTS_CALL:
                return Cause.CALLS
            self._events_call = message.number
            return Cause.EVENTS
        if isinstance(message, Reply):
            return Cause.EVENTS if message.number == self._events_call else Cause.CALLS
        return Cause.SESSIONS

    def take(self, now: float, *, final: bool = False) -> Reading:
        """The bytes since the last reading. Unless it is `final`, those of a half-received message stay for later."""
        self._settle(now, final=final)
        reading = Reading(self._mqtt_bytes, self._settled)
        self._mqtt_bytes, self._settled = 0, {}
        return reading

    def _settle(self, now: float, *, final: bool) -> None:
        if whole_bytes := sum(self._stream_bytes.values()):
            # A stream's messages go either way. As many went up as the pieces from the node have room for.
            upward_bytes = min(whole_bytes, max(0, self._up.unexplained_bytes))
            for cause, size_bytes in self._stream_bytes.items():
                self._up.add(cause, share_bytes := size_bytes * upward_bytes // whole_bytes)
                self._down.add(cause, size_bytes - share_bytes)
            self._stream_bytes = {}
        self._settle_down(final)
        self._settle_up(now, final)

    def _settle_down(self, final: bool) -> None:
        """A message is counted before its frames, so the part that is still queued stays for the next reading."""
        down = self._down
        down.settle(down.cost_bytes, self._settled)
        queued_bytes = sum(down.message_bytes.values())
        unsent_bytes = 0 if final else max(0, queued_bytes - down.piece_bytes)
        down.piece_bytes = 0
        down.message_bytes = {
            cause: rest
            for cause, count in down.message_bytes.items()
            if (rest := count * unsent_bytes // queued_bytes)
        }

    def _settle_up(self, now: float, final: bool) -> None:
        """A message is counted after its frames, so the cost of an unfinished one stays for the next reading."""
        up = self._up
        if up.piece_bytes != self._unfinished_bytes:
            self._unfinished_at = now
        unread_bytes = up.unexplained_bytes
        if final or unread_bytes not in _UNFINISHED_BYTES or now - self._unfinished_at > _UNFINISHED_SECONDS:
            unread_bytes = 0
        kept_bytes = up.cost_bytes * unread_bytes // up.piece_bytes if unread_bytes else 0
        up.settle(up.cost_bytes - kept_bytes, self._settled)
        up.message_bytes = {}
        up.piece_bytes = self._unfinished_bytes = unread_bytes
