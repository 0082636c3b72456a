"""When a pull asks cloudcore again, and when it gives up. These tries are not the job's `retryTimes`."""

from enum import Enum, auto

from bus.registry.errors import ImageError
from kubetether.backoff import Backoff


class Obstacle(Enum):
    OFFLINE = auto()
    BUDGET = auto()
    BUSY = auto()
    DENIED = auto()
    TRANSIENT = auto()
    CHANGED = auto()


# In a row. A replica that has just taken the node over may not know its jobs and pods yet, so it denies.
_MAX_TRIES = {Obstacle.DENIED: 6, Obstacle.TRANSIENT: 8, Obstacle.CHANGED: 4}
_AFTER_BUDGET_SECONDS = 1


class Interrupted(ImageError):
    """Asking again may help."""

    def __init__(self, obstacle: Obstacle, cause: str) -> None:
        super().__init__(cause)
        self.obstacle = obstacle


class Retries:
    def __init__(self) -> None:
        self._backoff = Backoff(1, 30)
        self._tries = dict.fromkeys(_MAX_TRIES, 0)

    def seconds_after(self, interrupted: Interrupted) -> float:
        """Raises ImageError if the pull should fail."""
        obstacle = interrupted.obstacle
        if obstacle is Obstacle.OFFLINE:
            self.reset()
            return 0
        if obstacle is Obstacle.BUDGET:  # the wait is over, and cloudcore expects the request within seconds
            return _AFTER_BUDGET_SECONDS
        if obstacle in _MAX_TRIES:
            self._tries[obstacle] += 1
            if self._tries[obstacle] >= _MAX_TRIES[obstacle]:
                raise ImageError(str(interrupted))
        return self._backoff.next()

    def reset(self) -> None:
        """The pull has made progress."""
        self._backoff.reset()
        self._tries = dict.fromkeys(_MAX_TRIES, 0)
