"""When to try the broker again, after an attempt has failed or a connection has ended.

A poor link is retried at once, because it may be there for only a few seconds. A broker that turns us away is
retried less and less often, because each attempt costs a handshake.
"""

import random

from proto.transport.dialer import BackoffFormula
from proto.transport.pieces import NEVER

_FIRST_RETRY_SECONDS = 0.2
_JITTER = 0.5

_SHORT_OUTAGE_SECONDS = 180.0
_SHORT_OUTAGE_RETRY_SECONDS = 1.0
_OUTAGE_RETRY_SECONDS = 2.5
_METERED_OUTAGE_RETRY_SECONDS = 10.0  # the link itself may be away, and its next contact short
_REFUSED_RETRY_SECONDS = 60.0
_METERED_REFUSED_RETRY_SECONDS = 600.0

# Two clients with one id disconnect each other. Each connection then lasts for the other's wait and handshake.
# So a connection shows that we are welcome only if it outlasts a handshake by far more than the first wait.
_WELCOME_SECONDS = 2.0
_MAX_WELCOME_SECONDS = 10.0
_USEFUL_SECONDS = 1.0  # enough for a connection that has carried the session's frames


class ReconnectPolicy:
    """Call `attempting` before each attempt, and then `failed`, or `connected` and later `lost`."""

    def __init__(self, rng: random.Random, backoff: BackoffFormula, *, metered: bool = False) -> None:
        self._rng = rng
        self._backoff = backoff
        self._metered = metered
        self._attempted_at = 0.0
        self._connected_at = self._welcome_at = NEVER
        self._outage_since = NEVER
        self._outage_failures = 0
        self._hang_ups = 0  # in a row, before the login
        self._refusals = 0

    def attempting(self, now: float) -> None:
        self._attempted_at = now

    def connected(self, now: float) -> None:
        self._welcome_at = now + min(_WELCOME_SECONDS + now - self._attempted_at, _MAX_WELCOME_SECONDS)
        self._connected_at, self._outage_since = now, NEVER
        self._outage_failures = self._hang_ups = 0

    def lost(self, now: float, *, was_useful: bool = False) -> float:
        """Returns the seconds to wait. A connection that ends right away counts as a refusal.

        `was_useful`: the other end of the session was heard on it.
        """
        if now >= self._welcome_at or (was_useful and now >= self._connected_at + _USEFUL_SECONDS):
            self._refusals = 0
        return self._after_refusal()

    def failed(self, now: float, *, reached: bool, refused: bool) -> float:
        """Returns the seconds to wait. `reached`: the TCP connection was made. `refused`: we were rejected."""
        if refused:
            return self._after_refusal()
        self._outage_since = min(self._outage_since, now)
        self._outage_failures += 1
        self._hang_ups = self._hang_ups + 1 if reached else 0
        is_short = now - self._outage_since < _SHORT_OUTAGE_SECONDS
        if is_short and not reached:
            # An attempt that timed out has already waited.
            wait_seconds = self._wait_seconds(self._outage_failures, _SHORT_OUTAGE_RETRY_SECONDS)
            return max(0.0, self._attempted_at + wait_seconds - now)
        if is_short or not self._metered:
            # Also for a hang-up before the login, which is how a load balancer says that its broker is down.
            return self._wait_seconds(self._outage_failures, _OUTAGE_RETRY_SECONDS)
        if reached:  # one such attempt is usual at the edge of coverage, and the contact may have just begun
            return self._wait_seconds(self._hang_ups, _METERED_REFUSED_RETRY_SECONDS)
        return self._wait_seconds(self._outage_failures, _METERED_OUTAGE_RETRY_SECONDS)

    def _after_refusal(self) -> float:
        self._refusals += 1
        cap_seconds = _METERED_REFUSED_RETRY_SECONDS if self._metered else _REFUSED_RETRY_SECONDS
        return self._wait_seconds(self._refusals, cap_seconds)

    def _wait_seconds(self, failures: int, cap_seconds: float) -> float:
        return self._backoff(
            failures, _FIRST_RETRY_SECONDS, cap_seconds, jitter=_JITTER, uniform=self._rng.uniform
        )
