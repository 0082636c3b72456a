"""The one thread that writes to the store.

An executor would take three futures, their locks and three turns of the event loop for each commit. On a device
that has just woken up, that costs more CPU time than a small transaction.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_OnDone = Callable[[Any], None]
_Job = tuple[Callable[[], object], _OnDone | None, "asyncio.Future[Any]"]


class WriterThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="store", daemon=True)
        self._closed = False

    def run(
        self, work: Callable[[], T], on_done: Callable[[T | BaseException], None] | None = None
    ) -> asyncio.Future[T]:
        """Runs `work` after all earlier work, even if the future is cancelled.

        `on_done` then gets its result or its exception, on the event loop, before the caller resumes.
        """
        if self._closed:
            raise RuntimeError("the store is closed")
        if self._thread.ident is None:
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((work, on_done, future))
        return future

    def close(self) -> None:
        """Waits for the work that is queued."""
        self._closed = True
        if self._thread.ident is not None:
            self._jobs.put(None)
            self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            _run_job(*job)
            del job  # it holds the bodies of a whole batch


def _run_job(work: Callable[[], object], on_done: _OnDone | None, future: asyncio.Future[Any]) -> None:
    try:
        outcome = work()
    except BaseException as error:
        outcome = error
    with suppress(RuntimeError):  # the event loop has been closed
        future.get_loop().call_soon_threadsafe(_finish, outcome, on_done, future)


def _finish(outcome: object, on_done: _OnDone | None, future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        # This only schedules the caller, so `on_done` still runs first.
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
    if on_done:
        on_done(outcome)
