"""Sends the cloud each status overlay that differs from the cloud's copy of the object.

There are no acks: the cloud's next copy of the object is the answer. A status is sent at most once for each session
and copy, so one that the API server refuses or rewrites is not sent in an endless loop.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from bus.uplink import Uplink
from edgecore.kubelet.liveness import KubeletLiveness
from edgecore.store import Store, StoreError, Withheld, store_backoff
from edgecore.store.history import Change
from kubetether.waiting import wait_at_most
from proto.items import Key
from proto.messages import KubeletHealth, Status
from proto.sync.status_overlay import NODE, POD, has_ended, merge_status, pack_status, same_status
from proto.transport.dialer import SessionOpened
from proto.transport.session import Session

_GAP_SECONDS = 0.1  # statuses written meanwhile collapse into the latest
_ECHO_SECONDS = 1.0  # a copy that differs is often just the echo of the previous status


class StatusSender:
    def __init__(self, uplink: Uplink, store: Store, liveness: KubeletLiveness) -> None:
        self._uplink = uplink
        self._store = store
        self._liveness = liveness
        self._resend_all = False
        self._due: dict[Key, float] = {}
        self._sent: dict[Key, tuple[bytes, int]] = {}  # the hashes of the cloud's copy and of the overlay
        self._changed_offline: set[Key] = set()
        self._wake = asyncio.Event()

    def enqueue(self, key: Key, delay_seconds: float = 0) -> None:
        if self._uplink.session:
            at = time.monotonic() + delay_seconds
            self._due[key] = min(at, self._due.get(key, at))
            self._wake.set()
        elif not delay_seconds:
            self._changed_offline.add(key)

    def waiting(self) -> int:
        """The number of objects whose status has changed since the last session of this process."""
        return len(self._changed_offline)

    async def run(self) -> None:
        backoff = store_backoff()
        while True:
            self._wake.clear()
            try:
                if self._send_due():
                    await asyncio.sleep(_GAP_SECONDS)
            except StoreError:
                await asyncio.sleep(backoff.next())  # StoreSyncer reports the error and repairs the store
                continue
            backoff.reset()
            await wait_at_most(self._wake, min(self._due.values(), default=math.inf) - time.monotonic())

    def on_session_opened(self, _: SessionOpened) -> None:
        self._request_resend()

    def on_kubelet(self, _: KubeletHealth) -> None:
        self._request_resend()

    def on_store_changed(self, changes: Sequence[Change]) -> None:
        for change in changes:
            if change.key.kind in (NODE, POD):
                self.enqueue(change.key, _ECHO_SECONDS)

    def _request_resend(self) -> None:
        self._resend_all = True
        self._wake.set()

    def _send_due(self) -> bool:
        if (session := self._uplink.session) is None:
            self._due.clear()
            return False
        if self._resend_all:
            self._due = {key: 0.0 for kind in (NODE, POD) for key, _ in self._store.object_versions(kind)}
            self._sent.clear()
            self._changed_offline.clear()
        now, sent_any = time.monotonic(), False
        for key in [key for key, at in self._due.items() if at <= now]:
            with suppress(Withheld):  # it is queued again when its new copy arrives
                sent_any |= self._send(session, key)
            del self._due[key]
        self._resend_all = False
        return sent_any

    def _send(self, session: Session, key: Key) -> bool:
        stored = self._store.stored(key)
        if stored is None or (kubelet_status := stored.kubelet_status) is None:
            self._sent.pop(key, None)
            return False
        obj = msgspec.json.decode(stored.body)
        merged = merge_status(key.kind, obj, kubelet_status)
        # A pod that has ended stays ended. Any other status may be stale unless the kubelet is alive.
        if self._liveness.state != KubeletHealth.ALIVE and not (key.kind == POD and has_ended(merged)):
            return False
        # After an outage the cloud's Node probably says NotReady, and our copy does not show that yet.
        needs_sending = (
            kubelet_status.finished or not same_status(merged, obj) or (self._resend_all and key.kind == NODE)
        )
        fingerprint = stored.hash, hash(stored.overlay)
        if not needs_sending or self._sent.get(key) == fingerprint:
            return False
        self._sent[key] = fingerprint
        self._uplink.send(session, Status(*key, stored.uid, pack_status(kubelet_status)))
        return True
