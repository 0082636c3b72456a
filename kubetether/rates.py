"""A rate limit, for requests from peers that are not authenticated."""


class TokenBucket:
    """Allows `burst` at once, and `per_second` in the long run."""

    __slots__ = ("_burst", "_full_at", "_gap_seconds")

    def __init__(self, per_second: float, burst: int) -> None:
        self._gap_seconds = 1 / per_second
        self._burst = burst
        self._full_at = float("-inf")

    def take(self, now: float) -> bool:
        full_at = max(self._full_at, now) + self._gap_seconds
        if full_at - now > (self._burst + 0.5) * self._gap_seconds:
            return False
        self._full_at = full_at
        return True

    def give_back(self) -> None:
        """Undoes one `take`."""
        self._full_at -= self._gap_seconds
