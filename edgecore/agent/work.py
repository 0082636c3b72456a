"""Runs the work items in the store, and sends their reports.

Work starts when its item is on disk and is cancelled when the item is removed, with or without a link. The
outbox has the latest report of each item. It needs no acks: every new session is sent all of it again, and the
cloud withdraws an item only after it has recorded the outcome.

An item counts as removed only if it was deleted from the store that had it, or if a replacement store has
finished its first sync without it. A damaged item still counts as stored.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import msgspec

from bus.uplink import Uplink
from edgecore.metrics import UNSENT_REPORTS
from edgecore.store import StoreError, store_backoff
from edgecore.store.interface import Storage
from kubetether import __version__
from kubetether.logs import printable
from proto.items import Key, split_kind
from proto.json_struct import JsonStruct
from proto.messages import Channel, Report
from proto.sync.changes import Changes
from proto.transport.dialer import SessionOpened
from proto.work.items import is_work, read_work

log = logging.getLogger(__name__)

T = TypeVar("T")

_SEND_GAP_SECONDS = 0.25  # reports made meanwhile collapse into the latest
_READ_ONLY_POLL_SECONDS = 1.0


class _WorkTitle(JsonStruct, frozen=True):
    title: str = ""
    job: str = ""


class Withdrawn(Exception):
    """The item was just removed, and its task is about to be cancelled."""


class Work:
    """One piece of work, as its worker sees it."""

    def __init__(self, key: Key, store: Storage, post: Callable[[Report], None]) -> None:
        self.key = key
        self.last_report = store.report(key)  # from before a restart, or None
        self.store_id = store.id  # of the store that last had the item
        self._store = store
        self._post = post
        self._changed = asyncio.Event()

    def spec(self, spec_type: type[T]) -> T:
        """Reads the current spec, because the cloud may update parts of it, such as a password."""
        if (body := self._store.body(self.key)) is None:
            raise Withdrawn if self.absence_is_removal() else StoreError("the store has yet to sync")
        return read_work(body, spec_type)

    def absence_is_removal(self) -> bool:
        return self.store_id == self._store.id or self._store.is_loaded(self.key.kind)

    async def next_change(self) -> None:
        """Waits until this or any other work may have changed in the store."""
        await self._changed.wait()
        self._changed.clear()

    def notify_change(self) -> None:
        self._changed.set()

    async def report(self, report: msgspec.Struct | bytes) -> None:
        body = report if isinstance(report, bytes) else msgspec.json.encode(report)
        if body != self.last_report:
            self.last_report = body
            with suppress(StoreError):  # the report may be about the full disk, so it is still sent
                await self._store.commit(Changes(reports=((self.key, body),)))
            self._post(Report(self.key.kind, self.key.name, body))


Worker = Callable[[Work], Awaitable[None]]


async def no_work(_: Work) -> None:
    """The worker for an item that only has to be stored."""


class WorkRunner:
    def __init__(self, uplink: Uplink, store: Storage, workers: Mapping[str, Worker]) -> None:
        self._uplink = uplink
        self._store = store
        self._workers = workers
        self._running: dict[Key, tuple[Work, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # includes cancelled tasks that have not ended yet
        self._stopped = False
        self._outbox: dict[Key, Report] = {}
        self._unsent: dict[Key, None] = {}
        self._resend_all = False
        self._reconcile_due = asyncio.Event()
        self._send_due = asyncio.Event()
        self._notify = uplink.add_source(Channel.REPORTS, self._pull)
        UNSENT_REPORTS.set_function(lambda: len(self._unsent))

    def running(self) -> list[str]:
        """The titles of the running work, for `edgecore status`."""
        return [self._title(key) for key, (_, task) in self._running.items() if not task.done()]

    def _title(self, key: Key) -> str:
        titled = _WorkTitle()
        with suppress(StoreError, ValueError):
            titled = read_work(self._store.body(key) or b"", _WorkTitle)
        return titled.title or f"{split_kind(key.kind)[1]} {titled.job or key.name}"

    def waiting(self) -> int:
        return len(self._unsent)

    def request_reconcile(self) -> None:
        """Asks for a reconcile, because the work items in the store may have changed."""
        self._reconcile_due.set()

    def on_session_opened(self, _: SessionOpened) -> None:
        # The sending task refills `_unsent`, so `waiting` gives every handler of this session the same count.
        self._resend_all = True
        self._send_due.set()

    @asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """All work has ended before the block starts, and none starts during it."""
        self._stopped = True
        try:
            for key in list(self._running):
                self._drop(key)
            if self._tasks:
                await asyncio.wait(self._tasks)
            yield
        finally:
            self._stopped = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send(), name="outbox")
            backoff = store_backoff()
            while True:
                self._reconcile_due.clear()
                try:
                    self._reconcile(tasks)
                except StoreError:
                    await asyncio.sleep(backoff.next())  # StoreSyncer reports the error and repairs the store
                else:
                    backoff.reset()
                    await self._reconcile_due.wait()

    def _reconcile(self, tasks: asyncio.TaskGroup) -> None:
        if self._stopped:
            return
        kinds = [info.kind for info in self._store.kinds() if is_work(info.kind)]
        stored = {key: None for kind in kinds for key, _ in self._store.object_versions(kind)}
        for key, (work, _) in list(self._running.items()):
            if key in stored:
                work.store_id = self._store.id
                work.notify_change()
            elif work.absence_is_removal():
                self._drop(key)
        for key in stored:
            if key not in self._running:
                work = Work(key, self._store, self._post)
                if work.last_report:
                    self._post(Report(key.kind, key.name, work.last_report))
                task = tasks.create_task(self._run_worker(work), name=str(key))
                self._running[key] = work, task
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _drop(self, key: Key) -> None:
        _, task = self._running.pop(key)
        task.cancel()
        self._outbox.pop(key, None)
        self._unsent.pop(key, None)

    async def _run_worker(self, work: Work) -> None:
        kind, _, name = work.key
        if kind not in self._workers:
            refusal = f"edgecore {__version__} cannot do {split_kind(kind)[1]} work: upgrade it"
            self._post(Report(kind, name, refusal=refusal))
            return
        # On a read-only disk, sound work would fail because it cannot write its journal or its images.
        while self._store.is_read_only():
            await asyncio.sleep(_READ_ONLY_POLL_SECONDS)
        backoff = store_backoff()
        while True:
            try:
                await self._workers[kind](work)
                return
            except StoreError:
                # Either the store recovers, or the item is withdrawn and this task is cancelled.
                await asyncio.sleep(backoff.next())
            except Withdrawn:
                return
            except Exception as error:
                log.exception("%s failed with an internal error", printable(str(work.key)))
                self._post(
                    Report(kind, name, refusal=f"edgecore failed with {type(error).__name__}: see its log")
                )
                return

    def _post(self, report: Report) -> None:
        key = Key(report.kind, "", report.name)
        self._outbox[key] = report
        self._unsent[key] = None
        self._send_due.set()

    async def _send(self) -> None:
        while await self._send_due.wait():
            self._send_due.clear()
            if self._resend_all:
                self._resend_all, self._unsent = False, dict.fromkeys(self._outbox)
            if self._uplink.session and self._unsent:
                self._notify()
                await asyncio.sleep(_SEND_GAP_SECONDS)

    def _pull(self) -> Report | None:
        if (key := next(iter(self._unsent), None)) is None:
            return None
        del self._unsent[key]
        return self._outbox[key]
