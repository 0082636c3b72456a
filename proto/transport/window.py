"""How many bytes may be in flight, and in pieces of what size.

Nothing can overtake what has been handed to the broker. So the window follows the link's measured rate: large
enough to keep the link busy, and small enough that little waits in front of an urgent message.

An ack also waits behind the other direction's data, which says nothing about this one. The peer's clock in each
frame shows that wait, and it is left out.
"""

import math

from proto.limits import KIB, MIB

# A link may have become slow since it was last measured. A piece of this size crosses 2,400 bit/s in 21 s, so
# the session hears from its peer in time.
UNMEASURED_PIECE_BYTES = 6 * KIB

_MIN_BYTES = 4 * KIB
_FIRST_BYTES = 16 * KIB
_RESTART_BYTES = 64 * KIB  # the most that is sent on the strength of an old or a small measurement
_MAX_BYTES = 2 * MIB
_EFFICIENT_PIECE_BYTES = 4 * KIB  # headers take 3% of it
_QUEUE_SECONDS = 0.25
_SHORT_PATH_SECONDS = 0.02
_MAX_PATH_SECONDS = 1.5
_HEADROOM = 1.5  # times the shortest round trip, for jitter
_SLOW_SECONDS = 1.0  # a later ack shows a slow link even if the window was not full
_IDLE_SECONDS = 1.0  # after this long with less than half the window in use, the link may have another rate
# A traffic shaper lets a burst pass at any speed, so only a run that is longer or larger shows the rate.
_BURST_SECONDS = 0.5
_BURST_BYTES = 512 * KIB
_UNKNOWN_WAIT_SECONDS = 2.0  # allowed for a peer whose frames have no clock
_CLOCK_DRIFT = 1e-4


class SendWindow:
    __slots__ = (
        "_ack_wait_seconds",
        "_busy_at",
        "_busy_since",
        "_clock_at",
        "_is_measured",
        "_least_lag_seconds",
        "_shortest_seconds",
        "acked_bytes",
        "awaits_first_ack",
        "size_bytes",
    )

    def __init__(self) -> None:
        self.size_bytes = _FIRST_BYTES
        self.acked_bytes = 0  # since the last pause
        # On a short path, waiting for one piece's ack costs less than cutting a whole window into small pieces.
        self.awaits_first_ack = False
        self._shortest_seconds = math.inf  # the round trip with nothing queued
        self._is_measured = False
        self._ack_wait_seconds = _UNKNOWN_WAIT_SECONDS
        self._least_lag_seconds = math.inf  # of the peer's clock in a frame, behind ours
        self._clock_at = 0.0
        self._busy_since = math.inf
        self._busy_at = -math.inf

    @property
    def piece_bytes(self) -> int:
        if (size_bytes := self.size_bytes // 4) < _EFFICIENT_PIECE_BYTES:
            return min(self.size_bytes // 2, _EFFICIENT_PIECE_BYTES)
        return (
            size_bytes if self._is_measured or size_bytes < UNMEASURED_PIECE_BYTES else UNMEASURED_PIECE_BYTES
        )

    @property
    def flight_bytes(self) -> int:
        """How much may be in flight now."""
        return UNMEASURED_PIECE_BYTES if self.awaits_first_ack else self.size_bytes

    @property
    def whole_piece_bytes(self) -> int:
        """For a sender that gets only one piece in a turn."""
        return self.size_bytes if self._is_measured else self.piece_bytes

    def on_flight(self, flight_bytes: int, now: float) -> None:
        """Call it whenever the window is about to be used, and with the most that was in flight."""
        if 2 * flight_bytes > self.size_bytes:
            self._busy_since, self._busy_at = min(self._busy_since, now), max(self._busy_at, now)
        elif now > self._busy_at + _IDLE_SECONDS:
            self._is_measured = False
            if self.size_bytes >= _RESTART_BYTES:
                self.size_bytes = _RESTART_BYTES
                if not flight_bytes:
                    self.awaits_first_ack = self._shortest_seconds < _SHORT_PATH_SECONDS
            self._busy_since, self._busy_at, self.acked_bytes = math.inf, now, 0

    def on_turn(self, has_more: bool, now: float) -> None:
        """A sender that has more, and waits for its next turn, is not idle."""
        self._busy_at = math.inf if has_more else min(self._busy_at, now)

    def on_loss(self) -> None:
        self.size_bytes = max(self.size_bytes // 2, _MIN_BYTES)

    def on_round_trip(self, seconds: float) -> None:
        if seconds < self._shortest_seconds:
            self._shortest_seconds = seconds

    def on_peer_clock(self, lag_seconds: float, now: float) -> None:
        """Only changes of the lag count, so the two clocks need not agree."""
        drift_seconds, self._clock_at = abs(now - self._clock_at) * _CLOCK_DRIFT, now
        least_seconds = self._least_lag_seconds + drift_seconds
        self._least_lag_seconds = lag_seconds if lag_seconds < least_seconds else least_seconds
        self._ack_wait_seconds = lag_seconds - self._least_lag_seconds

    def on_ack(
        self, flight_bytes: int, least_seconds: float, most_seconds: float, now: float, *, is_full: bool
    ) -> None:
        """`flight_bytes` were in flight once the acked piece was sent, and the link delivered them in a time
        between the two bounds. The window grows by what is sure at worst, and shrinks by what is sure at best.
        """
        self._is_measured, self.awaits_first_ack = True, False
        self.on_round_trip(most_seconds)
        excess_seconds = self._ack_wait_seconds - (most_seconds - self._shortest_seconds)
        # No ack waits longer than its round trip. The peer's clock has stood still, as in a suspend.
        if excess_seconds > 0 and self._least_lag_seconds < math.inf:
            self._least_lag_seconds += excess_seconds
            self._ack_wait_seconds -= excess_seconds
        if self.size_bytes == _MIN_BYTES and flight_bytes <= 2 * _MIN_BYTES:
            # So little was queued that the path itself has become longer, as after a switch to a satellite.
            path_seconds = min(0.75 * (least_seconds - self._ack_wait_seconds), _MAX_PATH_SECONDS)
            self._shortest_seconds = max(self._shortest_seconds, path_seconds)
        target_seconds = _HEADROOM * self._shortest_seconds + _QUEUE_SECONDS + self._ack_wait_seconds
        if most_seconds <= target_seconds:
            if self.size_bytes < _RESTART_BYTES or self.size_bytes < 2 * flight_bytes:
                fits_bytes = int(flight_bytes * target_seconds / max(most_seconds, 1e-4))
                is_proven = now >= self._busy_since + _BURST_SECONDS or self.acked_bytes > _BURST_BYTES
                proven_bytes = 2 * flight_bytes if is_proven else 0
                limit_bytes = min(max(proven_bytes, _RESTART_BYTES), _MAX_BYTES)
                self.size_bytes = max(self.size_bytes, min(fits_bytes, limit_bytes))
        elif least_seconds > target_seconds and (is_full or least_seconds > _SLOW_SECONDS):
            fits_bytes = int(flight_bytes * target_seconds / least_seconds)
            self.size_bytes = max(min(self.size_bytes, fits_bytes), _MIN_BYTES)
