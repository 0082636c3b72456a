"""Waits between retries, jittered so that a fleet does not come back in step."""

import random


class Backoff:
    def __init__(self, first_seconds: float, cap_seconds: float) -> None:
        self._first_seconds = min(first_seconds, cap_seconds)
        self._cap_seconds = cap_seconds
        self._ceiling_seconds = self._first_seconds

    def next(self) -> float:
        """A wait in the upper half of a ceiling that doubles up to the cap."""
        ceiling_seconds = self._ceiling_seconds
        self._ceiling_seconds = min(ceiling_seconds * 2, self._cap_seconds)
        return random.uniform(ceiling_seconds / 2, ceiling_seconds)

    def reset(self) -> None:
        self._ceiling_seconds = self._first_seconds
