"""The bodies of objects that no node is assigned. cloudcore drops them, and reads one again when it is needed.

An item without a body still has its version and hash, so selectors, digests and receipts do not need the body.
Only sending it does, and a session keeps such a key pending until the body is loaded.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Set

from cloudcore.desired.state import DesiredState
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.field_selectors import NOT_SUPPORTED, by_name
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import Resource
from proto.items import Item, Key, make_item
from proto.json_struct import Json
from proto.limits import MIB

_CACHE_BYTES = 8 * MIB
_MAX_SINGLE_READS = 100  # for more objects than this in one namespace, one list is cheaper
_WATCH_LAG_SECONDS = 5

_Scope = tuple[Resource, str]  # a resource and a namespace


class BodyCache:
    """The bodies that were dropped last. An object is often assigned just after it is created or listed."""

    def __init__(self) -> None:
        self._room_bytes = _CACHE_BYTES
        self._items: OrderedDict[Key, Item] = OrderedDict()  # oldest first; a dict is slow to find its first

    def unload(self, item: Item) -> Item:
        """Returns the item without its body."""
        self.discard(item.key)
        self._items[item.key] = item
        self._room_bytes -= len(item.body)
        while self._room_bytes < 0:
            self.discard(next(iter(self._items)))
        return item._replace(body=b"")

    def load(self, item: Item) -> Item:
        """Returns the item with its body, if that is cached, and else unchanged."""
        cached = self._items.get(item.key)
        if item.loaded or cached is None or cached.object_version != item.object_version:
            return item
        self.discard(item.key)
        return cached

    def discard(self, key: Key) -> None:
        if cached := self._items.pop(key, None):
            self._room_bytes += len(cached.body)


class BodyLoader:
    """Reads the bodies of assigned items from the API server, and puts them in the desired state."""

    def __init__(self, api: Api, desired: DesiredState, on_loaded: Callable[[Key], object]) -> None:
        self._api = api
        self._desired = desired
        self._on_loaded = on_loaded
        self._requested: dict[_Scope, set[Key]] = {}
        self._queue = WorkQueue("object bodies", self._load, workers=4, per_second=200)

    async def run(self) -> None:
        await self._queue.run()

    def request(self, resource: Resource, key: Key) -> None:
        self._requested.setdefault((resource, key.namespace), set()).add(key)
        self._queue.add((resource, key.namespace))

    async def _load(self, scope: _Scope) -> None:
        resource, namespace = scope
        async for obj in self._read(scope, self._missing(scope)):
            metadata = obj["metadata"]
            key = Key(resource.item_kind, namespace, metadata["name"])
            if self._is_missing(key):
                uid, _, version = self._desired.items[key].object_version
                # Any other version is left to the watch, so that versions never go backwards.
                if (metadata["uid"], metadata.get("resourceVersion", "")) == (uid, version):
                    self._desired.put(make_item(key.kind, obj))
                    self._on_loaded(key)
                    await asyncio.sleep(0)
        if self._missing(scope):
            self._queue.add(scope, _WATCH_LAG_SECONDS)

    async def _read(self, scope: _Scope, keys: Set[Key]) -> AsyncIterator[Json]:
        resource, namespace = scope
        path = resource.path(namespace)
        if len(keys) <= _MAX_SINGLE_READS:
            try:
                for key in list(keys):
                    async for obj in self._api.list_all(path, fieldSelector=by_name(key.name)):
                        yield obj
                return
            except ApiError as error:
                if error.status not in NOT_SUPPORTED:
                    raise
        async for obj in self._api.list_all(path):
            yield obj

    def _missing(self, scope: _Scope) -> Set[Key]:
        keys = set(filter(self._is_missing, self._requested.pop(scope, ())))
        if keys:
            self._requested[scope] = keys
        return keys

    def _is_missing(self, key: Key) -> bool:
        item = self._desired.items.get(key)
        return item is not None and not item.loaded and self._desired.needs_body(key)
