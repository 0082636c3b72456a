"""A timer that polls one of proto's state machines at its deadline."""

import asyncio
import math
from collections.abc import Callable
from weakref import WeakValueDictionary

_TICK_SECONDS = 0.002
_MARGIN_TICKS = 2  # event loops round to the millisecond, and firing just before the deadline would spin


def _nothing() -> None:
    pass


class _Ticks:
    """The timers of one event loop. Those that are due in the same tick share one of the loop's own."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due: dict[int, dict[DeadlineTimer, None]] = {}
        self._loop = loop
        self._handles: dict[int, asyncio.TimerHandle] = {}

    def start(self, tick: int) -> "dict[DeadlineTimer, None]":
        self._handles[tick] = self._loop.call_at(tick * _TICK_SECONDS, self._fire, tick)
        return self.due.setdefault(tick, {})

    def stop(self, tick: int) -> None:
        del self.due[tick]
        self._handles.pop(tick).cancel()

    def _fire(self, tick: int) -> None:
        del self._handles[tick]
        for timer in self.due.pop(tick):
            timer.on_tick(self._loop)


_ticks_by_loop: WeakValueDictionary[int, _Ticks] = WeakValueDictionary()


class DeadlineTimer:
    """Fires no later than a few milliseconds after the deadline, but possibly earlier.

    A deadline moves with every frame and rescheduling is costly, so `set` only ever makes the timer fire
    sooner.
    """

    __slots__ = ("_at", "_callback", "_tick", "_ticks")

    def __init__(self, callback: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self._ticks = _ticks_by_loop.get(id(loop)) or _ticks_by_loop.setdefault(id(loop), _Ticks(loop))
        self._callback = callback
        self._tick = 0  # while it is not set
        self._at = math.inf

    def set(self, at: float) -> None:
        if at < self._at:
            self.cancel()
            self._at = at
            tick = self._tick = (int(at / _TICK_SECONDS) if at > 0 else 0) + _MARGIN_TICKS
            (self._ticks.due.get(tick) or self._ticks.start(tick))[self] = None

    def cancel(self) -> None:
        if tick := self._tick:
            timers = self._ticks.due[tick]
            del timers[self]
            if not timers:
                self._ticks.stop(tick)
            self._tick, self._at = 0, math.inf

    def close(self) -> None:
        """Stops the timer for good, and drops the callback so that its owner is freed without a cycle
        collection.
        """
        self.cancel()
        self._callback, self._at = _nothing, -math.inf

    def on_tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self._tick, self._at = 0, math.inf
        loop.call_soon(self._fire)  # so that a callback that fails affects no other

    def _fire(self) -> None:
        self._callback()
