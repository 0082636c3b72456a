"""An ordered, de-duplicated stream of pieces over a broker that loses, repeats and reorders.

Links are metered and can be very slow, so data is never sent again on a mere time-out. A time-out sends a
small probe, and a piece counts as lost only when the peer has seen a later frame without it.

The window shrinks when acks come late, which keeps the broker's queue to a slow node a few seconds long.
That is how a heartbeat gets past a large object.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from proto.errors import BadFrame, ProtocolError
from proto.limits import KIB
from proto.transport.frames import Segment

_MAX_PIECES = 32  # in flight: the width of `Segment.sack`
_MIN_WINDOW_BYTES = 16 * KIB
_FIRST_WINDOW_BYTES = 64 * KIB
_MAX_WINDOW_BYTES = 1024 * KIB
_PROMPT_SECONDS = 1.5
_LATE_SECONDS = 4.0
_LAZY_ACK_SECONDS = 0.5  # long enough for the answer to a message to carry its ack
_FIRST_PROBE_SECONDS = 1.0
_MAX_PROBE_SECONDS = 3.0
_LAST_NUMBER = 2**32 - 1

NEVER = math.inf

# Given a size, returns the next piece (empty if none) and whether more is waiting.
PieceSource = Callable[[int], tuple[bytes, bool]]


@dataclass(slots=True)
class _SentPiece:
    piece: bytes
    number: int = 0  # of the frame that last carried it; 0 while it waits to be sent again
    urgent_at: float | None = None


class ReliableStream:
    def __init__(self, now: float) -> None:
        self.received_at = now  # when the last new frame arrived; a replayed one does not count
        self.sent_at = now
        self.waiting_since = NEVER  # since when an answer has been due and nothing has come
        self.round_trip_seconds = 0.0
        self._number = 0
        self._next_index = 0
        self._in_flight: dict[int, _SentPiece] = {}
        self._in_flight_bytes = 0
        self._window_bytes = _FIRST_WINDOW_BYTES
        self._shrunk_at_number = 0
        self._probe_number = 0  # of the last probe, until it is answered
        self._probe_at = NEVER
        self._probes = 0
        self._seen_by_peer = 0  # the highest of our numbers that the peer has seen
        self._seen = 0
        self._expected = 0
        self._out_of_order: dict[int, bytes] = {}
        self._ack_at = NEVER

    @property
    def deadline(self) -> float:
        return min(self._ack_at, self._probe_at)

    @property
    def all_acked(self) -> bool:
        return not self._in_flight

    @property
    def overdue(self) -> bool:
        """Whether a probe, too, has gone unanswered."""
        return self._probes > 1

    def probe(self, now: float) -> None:
        self._probe_at = now

    def drop_unordered(self) -> None:
        """Frees the pieces that wait for an earlier one. No further piece may be received."""
        self._out_of_order.clear()

    def receive(self, segment: Segment, now: float) -> list[bytes]:
        """Return the pieces that are now in order."""
        is_new = (
            bool(segment.piece)
            and segment.position >= self._expected
            and segment.position not in self._out_of_order
        )
        if segment.number > self._seen:
            self._seen = segment.number
            self.received_at = now
            self._process_acks(segment, now)
        elif not is_new:
            raise BadFrame("repeated")
        pieces = []
        if is_new:
            if segment.position >= self._expected + _MAX_PIECES:
                raise ProtocolError("a piece lies beyond the window")
            self._out_of_order[segment.position] = segment.piece
            while self._expected in self._out_of_order:
                pieces.append(self._out_of_order.pop(self._expected))
                self._expected += 1
        if segment.urgent or self._out_of_order:
            self._ack_at = now
        elif segment.piece:
            self._ack_at = min(self._ack_at, now + _LAZY_ACK_SECONDS)
        return pieces

    def poll(self, source: PieceSource, now: float) -> list[Segment]:
        """What to send now: lost pieces, then new ones as the window allows, else a probe or an ack."""
        out = [
            self._data_segment(index, True, now) for index, sent in self._in_flight.items() if not sent.number
        ]
        while self._has_room():
            piece, more = source(self._window_bytes // 4)
            if not piece:
                break
            self._in_flight[self._next_index] = _SentPiece(piece)
            self._in_flight_bytes += len(piece)
            self._next_index += 1
            # One prompt ack for each burst that strains the window is enough to pace and to measure by.
            urgent = not self._has_room() if more else self._in_flight_bytes > self._window_bytes // 4
            out.append(self._data_segment(self._next_index - 1, urgent, now))
        if now >= self._probe_at:
            out.append(self._segment(True, now))
            self._probe_number = self._number
            self._probes += 1
            self._probe_at = NEVER
        if out:
            self.waiting_since = min(self.waiting_since, now)
            if self._probe_at == NEVER:
                self._arm_probe(now)
        elif now >= self._ack_at:
            out.append(self._segment(False, now))
        return out

    def _has_room(self) -> bool:
        oldest = next(iter(self._in_flight), self._next_index)
        return self._next_index - oldest < _MAX_PIECES and self._in_flight_bytes < self._window_bytes

    def _arm_probe(self, now: float) -> None:
        wait_seconds = min(_FIRST_PROBE_SECONDS * max(self._probes, 1), _MAX_PROBE_SECONDS)
        self._probe_at = now + wait_seconds + self.round_trip_seconds

    def _data_segment(self, index: int, urgent: bool, now: float) -> Segment:
        sent = self._in_flight[index]
        segment = self._segment(urgent, now, index, sent.piece)
        sent.number, sent.urgent_at = segment.number, now if urgent else None
        return segment

    def _segment(self, urgent: bool, now: float, index: int = 0, piece: bytes = b"") -> Segment:
        if self._number == _LAST_NUMBER:
            raise ProtocolError("the session has used up its frame numbers")
        self._number += 1
        self._ack_at = NEVER
        self.sent_at = now
        sack = (
            sum(1 << (early - self._expected - 1) for early in self._out_of_order)
            if self._out_of_order
            else 0
        )
        return Segment(self._number, self._seen, self._expected, sack, urgent, index, piece)

    def _process_acks(self, segment: Segment, now: float) -> None:
        if segment.seen > self._number or segment.expected > self._next_index:
            raise ProtocolError("the peer acks what was never sent")
        for index, sent in list(self._in_flight.items()):
            beyond = index - segment.expected
            if beyond < 0 or (beyond > 0 and segment.sack >> (beyond - 1) & 1):
                del self._in_flight[index]
                self._in_flight_bytes -= len(sent.piece)
                if sent.urgent_at is not None:
                    self._measure(sent, now - sent.urgent_at)
            elif 0 < sent.number <= segment.seen:
                self._shrink(sent)
                sent.number = 0
        if segment.seen >= self._probe_number:
            self._probe_number = 0
        self._probes = 0
        if self._in_flight or self._probe_number:
            self.waiting_since = now
            # Only a new ack postpones the probe. Otherwise the peer's own traffic would hide a loss.
            if self._probe_at == NEVER or segment.seen > self._seen_by_peer:
                self._arm_probe(now)
        else:
            self.waiting_since = self._probe_at = NEVER
        self._seen_by_peer = segment.seen

    def _measure(self, sent: _SentPiece, seconds: float) -> None:
        self.round_trip_seconds += (min(seconds, 10.0) - self.round_trip_seconds) / 4
        if seconds > _LATE_SECONDS:
            self._shrink(sent)
        elif seconds < _PROMPT_SECONDS:
            self._window_bytes = min(self._window_bytes * 2, _MAX_WINDOW_BYTES)

    def _shrink(self, sent: _SentPiece) -> None:
        if sent.number > self._shrunk_at_number:  # once for each round trip
            self._shrunk_at_number = self._number
            self._window_bytes = max(self._window_bytes // 2, _MIN_WINDOW_BYTES)
