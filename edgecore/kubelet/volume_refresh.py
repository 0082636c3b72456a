"""Makes the kubelet sync a pod when a ConfigMap or Secret in its volumes has changed.

A kubelet watches each of these objects, but rewrites a volume only when it syncs the pod: about once a minute, or when
the pod's spec, labels or annotations change. So once its watch has been sent the object, its watch of pods is sent the
pod again with another `spec.schedulerName`. A kubelet has no use for that field, and unlike an annotation the downward
API cannot show it. Nothing is stored, so no other client and no status has the value.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Iterator

import msgspec

from edgecore.localapi.watches import WatchStream
from edgecore.store import Expired, Store, StoreError
from edgecore.store.history import Cursor
from edgecore.store.queries import START, Position, Scope
from edgecore.store.schema import Row
from proto.items import Key
from proto.json_struct import Json
from proto.sync.status_overlay import POD, has_ended

_CONFIG_MAP, _SECRET = "v1/ConfigMap", "v1/Secret"
_CACHE_SECONDS = 0.1  # for the kubelet to put what it was sent in its cache
_GAP_SECONDS = 1.0  # a kubelet syncs a pod no more often


class VolumeRefresher:
    def __init__(self, store: Store) -> None:
        self._store = store
        # The version that the kubelet was last sent, or 0 for an object that does not exist. An object that is not
        # here counts as changed, since an earlier process may have ended between the object and the pod.
        self._sent: dict[Key, int] = {}
        self._changed: set[Key] = set()
        self._due: set[Key] = set()  # waiting for the kubelet's watch of pods
        self._wake = asyncio.Event()
        self._wake_pod_watch = asyncio.Event()

    async def run(self) -> None:
        """Each change is due at once, and again two rounds later.

        A busy kubelet may sync before its cache has the object. It also forgets a sync that comes while it is writing
        the volume, which takes up to 2 s if the volume has a token that the cloud is slow to renew.
        """
        while await self._wake.wait():
            self._wake.clear()
            earlier = deque[set[Key]]([set(), set()])
            while self._changed or any(earlier):
                changed, self._changed = self._changed, set()
                await asyncio.sleep(_CACHE_SECONDS)
                self._due |= changed | earlier.popleft()
                self._wake_pod_watch.set()
                earlier.append(changed)
                if any(earlier):
                    await asyncio.sleep(_GAP_SECONDS)

    async def on_kubelet_watch(self, stream: WatchStream, cursor: Cursor, has_news: bool) -> None:
        """A `WatchHook`."""
        scope = stream.scope
        if scope.kind == POD:
            self._wake_pod_watch = cursor.wake
            if self._due:
                await self._send_pods(stream, cursor.version)
        elif has_news and scope.kind in (_CONFIG_MAP, _SECRET) and scope.name:
            self._record_sent(scope, cursor.version)

    def _record_sent(self, scope: Scope, version: int) -> None:
        key = Key(*scope)
        before = self._sent.pop(key, None)
        try:
            row = self._store.chunk(scope, START, version).rows.get(key[1:])
        except (Expired, StoreError):
            pass
        else:
            self._sent[key] = row.version if row else 0
        if before is None or before != self._sent.get(key):
            self._changed.add(key)
            self._wake.set()

    async def _send_pods(self, stream: WatchStream, version: int) -> None:
        """The events have the watch's own version, because the kubelet resumes from that of its last event."""
        due, self._due = self._due, set()
        unmounted = set(self._sent)
        after: Position | None = START
        try:
            while after:
                rows, after, _ = self._store.chunk(stream.scope, after, version)
                for row in rows.values():
                    pod = msgspec.json.decode(row.body)
                    mounted = set(_mounted_objects(pod))
                    unmounted -= mounted
                    if mounted & due and _is_running(pod):
                        pod["spec"]["schedulerName"] = f"volume-refresh-{secrets.token_hex(8)}"
                        await stream.send_modified(Row(version, msgspec.json.encode(pod)))
                await asyncio.sleep(0)
            due.clear()
        except (Expired, StoreError):
            return  # StoreSyncer reports the error and repairs the store
        finally:
            self._due |= due
        for key in unmounted:
            self._sent.pop(key, None)


def _is_running(pod: Json) -> bool:
    """A pod without an address is synced anyway, when its sandbox has started. A terminating pod's volumes stay."""
    has_sandbox = bool((pod.get("status") or {}).get("podIP"))
    return has_sandbox and not has_ended(pod) and "deletionTimestamp" not in pod["metadata"]


def _mounted_objects(pod: Json) -> Iterator[Key]:
    for volume in pod["spec"].get("volumes") or ():
        for source in (volume, *((volume.get("projected") or {}).get("sources") or ())):
            for field, kind in (("configMap", _CONFIG_MAP), ("secret", _SECRET)):
                if reference := source.get(field):
                    name = reference.get("name") or reference.get("secretName", "")
                    yield Key(kind, pod["metadata"]["namespace"], name)
