"""Applies the cloud's batches to the store, and repairs or purges the store when it must.

One task does all of this, in order. So a summary is never computed while a commit of the previous session is
still running, and an ack is sent only by the line that follows its commit.
"""

import asyncio
import logging
from contextlib import suppress
from typing import Protocol

from bus.uplink import Uplink
from edgecore.agent.work import WorkRunner
from edgecore.metrics import RESYNCS, STORE_FAILING
from edgecore.store import StoreCorrupt, StoreError, Withheld, store_backoff
from edgecore.store.interface import Storage
from edgecore.store.transfer_files import TransferFiles
from kubetether.handlers import Handlers, report_failure
from kubetether.logs import WarnOnce
from proto.capabilities import Capability
from proto.errors import ProtocolError
from proto.messages import Batch, CloseReason, Inspect
from proto.sync.changes import Changes
from proto.sync.edge import EdgeSync
from proto.transport.dialer import SessionEnded, SessionOpened
from proto.transport.session import Session
from proto.work.items import is_work

log = logging.getLogger(__name__)

_MAX_QUEUED = 64  # cloudcore has at most 8 batches and one Inspect in flight


class FilePurge(Protocol):
    """The part of a purge that removes files. A node with no data folder has none."""

    def begin(self) -> None: ...
    async def finish(self) -> None: ...


class _Recover:
    """The store may be corrupt or deleted."""


class _Purge:
    """Only wakes the task: a purge that is due runs before any step, wherever this one is in the queue."""


_Step = SessionOpened | Inspect | Batch | _Recover | _Purge


class StoreSyncer:
    def __init__(
        self,
        uplink: Uplink,
        store: Storage,
        transfers: TransferFiles,
        work: WorkRunner,
        file_purge: FilePurge | None,
    ) -> None:
        self.store_error = ""  # why the store cannot be written
        self.store_error_changed = Handlers[str]()
        self.work_changed = Handlers[()]()
        self.purge_started = Handlers[()]()  # from now on, a restart finishes the purge
        self._uplink = uplink
        self._store = store
        self._transfers = transfers
        self._work = work
        self._file_purge = file_purge
        self._queue: asyncio.Queue[_Step] = asyncio.Queue()
        self._session: Session | None = None  # the one that the current step belongs to
        self._sync = EdgeSync(store, transfers)
        self._corrupt = False
        self._purge_due = False
        self._store_warning = WarnOnce(log)
        self._failures = WarnOnce(log)
        STORE_FAILING.set_function(lambda: bool(self.store_error))

    def on_session_opened(self, opened: SessionOpened) -> None:
        self._queue.put_nowait(opened)

    def on_session_ended(self, ended: SessionEnded) -> None:
        if ended.reason == CloseReason.NODE_DELETED:
            self._purge_due = True
            self._queue.put_nowait(_Purge())
            if self._file_purge:
                self._file_purge.begin()
            self.purge_started.notify()

    def on_sync_message(self, message: Inspect | Batch) -> None:
        if self._queue.qsize() >= _MAX_QUEUED:
            raise ProtocolError("too many requests are waiting")
        self._queue.put_nowait(message)

    def on_store_corrupt(self) -> None:
        if not self._corrupt:
            self._corrupt = True
            self._queue.put_nowait(_Recover())

    def on_object_withheld(self) -> None:
        """Restarts the session, because cloudcore learns what the store lacks from a session's summary."""
        if self._uplink.session:
            RESYNCS.labels("object-damaged").inc()
            self._uplink.close(CloseReason.RESYNC, "a stored object is damaged")

    def check_store(self) -> None:
        """Finds a store.db that was deleted or replaced while no batch arrived."""
        try:
            self._store.check()
        except StoreCorrupt:
            self.on_store_corrupt()

    async def run(self) -> None:
        while True:
            await self._run_with_retries(await self._queue.get())

    async def _run_with_retries(self, step: _Step) -> None:
        """A failed write is retried here, because sending the batch again would cost bytes."""
        backoff = store_backoff()
        while True:
            try:
                await self._run_step(step)
            except Withheld:
                self.on_object_withheld()  # the damaged object was the base of a delta
            except StoreError as error:
                # A failing disk can damage the new file too, so a recovery or a purge is always retried.
                if not isinstance(error, StoreCorrupt) or self._is_maintenance(step):
                    self._set_store_error(str(error))
                    await asyncio.sleep(backoff.next())
                    continue
                self.on_store_corrupt()
            except ProtocolError as error:
                self._uplink.close(CloseReason.BAD_PROTOCOL, str(error))
            except Exception as error:
                if self._is_maintenance(step):
                    raise  # a new session would not redo it, but the next start does
                report_failure(self._failures, "the sync of the store", error)
                self._uplink.restart_session()
            return

    def _is_maintenance(self, step: _Step) -> bool:
        return self._purge_due or isinstance(step, _Recover)

    async def _run_step(self, step: _Step) -> None:
        if self._purge_due:
            await self._purge()
        if isinstance(step, SessionOpened):
            self._session, self._sync = step.session, EdgeSync(self._store, self._transfers)
        session = self._session
        if isinstance(step, _Recover):
            if self._corrupt:
                await self._recover()
        elif session is None or session is not self._uplink.session or self._corrupt:
            return  # the next session starts with a new summary
        elif isinstance(step, SessionOpened):
            RESYNCS.labels("session").inc()
            if not session.terms.has(Capability.TRANSFERS):  # this cloud would never finish or abandon them
                with suppress(StoreError):
                    self._transfers.discard(self._transfers.sizes())
            self._uplink.send(session, self._sync.summary(self._store.id))
        elif isinstance(step, Inspect):
            self._uplink.send(session, self._sync.inspect(step))
        elif isinstance(step, Batch):
            await self._apply_batch(session, step)

    async def _apply_batch(self, session: Session, batch: Batch) -> None:
        if batch.abandoned:
            self._transfers.discard(batch.abandoned)
        if batch.part:
            await asyncio.to_thread(self._transfers.write, batch.part)
        commit = self._sync.prepare(batch)
        if batch.part is None or commit.changes != Changes():
            await self._commit(commit.changes)
        self._set_store_error("")
        if commit.finished:
            # The batch must not be applied again, and the next session abandons what is left.
            with suppress(StoreError):
                self._transfers.discard(commit.finished)
        self._uplink.send(session, commit.ack)
        if commit.ack.rejected:
            RESYNCS.labels("rejected-delta").inc()

    async def _commit(self, changes: Changes) -> None:
        await self._store.commit(changes)
        keys = [item.key for item in changes.puts] + [removal.key for removal in changes.removals]
        if changes.unloaded is not None or any(map(is_work, {key.kind for key in keys})):
            self.work_changed.notify()

    async def _recover(self) -> None:
        former_id = self._store.id
        await self._store.recover()
        self._corrupt = False
        self.work_changed.notify()
        self._set_store_error("")
        outcome = "repaired" if self._store.id == former_id else "replaced"
        RESYNCS.labels(f"store-{outcome}").inc()
        self._uplink.close(CloseReason.RESYNC, f"the store was {outcome}")

    async def _purge(self) -> None:
        async with self._work.stopped():
            # This commit shows the deletions to watchers. If it fails, `finish` replaces the store's files.
            with suppress(StoreError):
                await self._store.commit(self._sync.purge())
            if self._file_purge:
                await self._file_purge.finish()
        self._purge_due = self._corrupt = False
        self._set_store_error("")

    def _set_store_error(self, error: str) -> None:
        if error == self.store_error:
            return
        if error and self.store_error:  # one full disk fails both the store and the parts of transfers
            log.info("the store still cannot be written: %s", error)
        elif error:
            self._store_warning.report(f"{error}; nothing is acked until the store can be written")
        else:
            self._store_warning.clear("the store can be written again")
        self.store_error = error
        self.store_error_changed.notify(error)
