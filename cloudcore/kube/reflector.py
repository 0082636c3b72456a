"""The list-and-watch loop behind informers. A connection runs one for each resource, namespace and selectors.

A reflector lists, watches from the list's resourceVersion, and relists after any error or early end of a watch.
Watches are short and the server ends them, so one that outlives its timeout shows a stall that nothing else would.

Unlike client-go's shared informer, it keeps no objects: each store keeps only its own parsed form. A store that
joins a running watch therefore gets one list of its own, while the watch goes on for the others.
"""

import asyncio
import math
import random
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import Resource
from kubetether.backoff import Backoff
from kubetether.waiting import wait_at_most
from proto.json_struct import Json
from proto.selectors import Selector

Name = tuple[str, str]  # namespace and name
Version = tuple[str, str]  # UID and resourceVersion

_PAGE_OBJECTS = 500
_WATCH_GRACE_SECONDS = 3
_STABLE_WATCH_SECONDS = 2  # a watch that lasts this long resets the back-off


class Query(NamedTuple):
    """What a reflector lists and watches."""

    resource: Resource
    namespace: str
    label_selector: str
    field_selector: str

    @property
    def path(self) -> str:
        return self.resource.path(self.namespace)

    @property
    def params(self) -> dict[str, str | int]:
        selectors = {"labelSelector": self.label_selector, "fieldSelector": self.field_selector}
        return {name: text for name, text in selectors.items() if text}


class ReflectorStore(Protocol):
    """What a reflector writes to. No method may raise. A store may change or keep an object that it is given."""

    versions: dict[Name, Version]  # of the objects that it has seen

    def parse_into(self, objects: dict[Name, Any], name: Name, obj: Json) -> None: ...

    def replace(
        self, versions: dict[Name, Version], changed: dict[Name, Any], listed_at: float, *, can_watch: bool
    ) -> None: ...

    def update(self, name: Name, version: Version, parsed: dict[Name, Any]) -> None: ...

    def delete(self, name: Name) -> None: ...

    def watch_started(self) -> None: ...

    def read_failed(self, error: ApiError) -> None: ...


class _Change(NamedTuple):
    """A watch event in the form that its store keeps, which may be far smaller than the object."""

    name: Name
    version: Version
    parsed: dict[Name, Any] | None  # None if the object is gone, and empty if it cannot be parsed


class _Subscription:
    """One store's place in a reflector."""

    def __init__(self, store: ReflectorStore, query: Query, labels: Selector | None) -> None:
        self.store = store
        self.query = query
        self.labels = labels  # set if the reflector's query lacks the store's label selector
        # Cancelling the subscriber's task cancels this at once, so the store gets no call afterwards.
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Until the store has a list: each object's latest change during that list, oldest first.
        self.backlog: dict[Name, _Change] | None = {}
        self.own_list: asyncio.Task[None] | None = None
        self.own_list_version = 0  # events up to this resourceVersion are already in the store's own list

    def selects(self, obj: Json) -> bool:
        return self.labels is None or self.labels.matches(obj["metadata"].get("labels") or {})

    def deliver(self, deleted: bool, obj: Json, *, shared: bool) -> None:
        """`shared` means that another store needs the object after this one."""
        if self.ended.done():
            return
        change = _Change(*_identify(obj), None if deleted or not self.selects(obj) else {})
        if change.parsed is not None:
            self.store.parse_into(change.parsed, change.name, _copy(obj) if shared else obj)
        if self.backlog is None:
            self.apply(change)
        else:
            self.backlog.pop(change.name, None)
            self.backlog[change.name] = change

    def apply(self, change: _Change) -> None:
        name, version, parsed = change
        if self.ended.done():
            return
        if self.own_list_version:
            if version[1].isdecimal() and int(version[1]) <= self.own_list_version:
                return
            self.own_list_version = 0
        if parsed is None:
            self.store.delete(name)
        else:
            self.store.update(name, version, parsed)

    def fail(self, error: Exception) -> None:
        """Raises an unexpected exception in the subscriber's task."""
        if not self.ended.done():
            self.ended.set_exception(error)


class _Listing:
    """A list that is being read for one store. The store is not touched until the list is complete."""

    def __init__(self, subscription: _Subscription) -> None:
        self.subscription = subscription
        self.versions: dict[Name, Version] = {}
        self.changed: dict[Name, Any] = {}

    def add(self, obj: Json, *, shared: bool) -> None:
        subscription, store = self.subscription, self.subscription.store
        if not subscription.ended.done() and subscription.selects(obj):
            name, version = _identify(obj)
            self.versions[name] = version
            if version != store.versions.get(name):
                store.parse_into(self.changed, name, _copy(obj) if shared else obj)

    def commit(self, listed_at: float, *, can_watch: bool) -> None:
        self.subscription.backlog, self.subscription.own_list_version = None, 0
        if not self.subscription.ended.done():
            self.subscription.store.replace(self.versions, self.changed, listed_at, can_watch=can_watch)


class Reflector:
    """Runs while at least one store is subscribed."""

    def __init__(self, api: Api, query: Query, watch_seconds: float) -> None:
        self._api = api
        self._query = query
        self._watch_seconds = watch_seconds
        self._subscriptions: list[_Subscription] = []
        self._subscribed = asyncio.Event()
        self._round: asyncio.Timeout | None = None  # one list and the watches that follow it
        self._round_began_at = -math.inf
        self._watching_since: float | None = None
        self._can_watch = True  # whether the server accepted the latest watch
        self._task = asyncio.create_task(self._run(), name=f"{query.resource} reflector")

    @classmethod
    def shared(cls, api: Api, query: Query, watch_seconds: float) -> "Reflector":
        """The running reflector that covers the query, or a new one. Call `feed` on it before any other await.

        One without a label selector also covers a query that has one.
        """
        running: Mapping[Any, Reflector] = api.reflectors
        if found := running.get(query) or running.get(query._replace(label_selector="")):
            return found
        reflector = api.reflectors[query] = cls(api, query, watch_seconds)
        return reflector

    async def feed(self, store: ReflectorStore, query: Query) -> None:
        """Keeps the store up to date until this call is cancelled."""
        labels = None if query == self._query else Selector.parse(query.label_selector)
        subscription = _Subscription(store, query, labels)
        self._subscriptions.append(subscription)
        self._subscribed.set()
        try:
            self._start_own_lists()
            await subscription.ended
        finally:
            self._subscriptions.remove(subscription)
            if subscription.own_list:
                subscription.own_list.cancel()
            if not self._subscriptions:
                self._unregister()
                self._task.cancel()
                await asyncio.wait([self._task])

    def list_again(self, newer_than: float) -> None:
        """Drops the watch and relists, unless the last list began after that monotonic time."""
        if self._round and self._round_began_at <= newer_than:
            self._round.reschedule(0)
            self._round = None

    def _unregister(self) -> None:
        if self._api.reflectors.get(self._query) is self:
            del self._api.reflectors[self._query]

    async def _run(self) -> None:
        try:
            await self._retry_forever()
        except Exception as error:
            self._unregister()
            for subscription in self._subscriptions:
                subscription.fail(error)

    async def _retry_forever(self) -> None:
        backoff, refused_backoff = Backoff(0.1, 2), Backoff(1, 5)
        while True:
            refused = False
            self._round_began_at = time.monotonic()
            self._subscribed.clear()
            try:
                async with asyncio.timeout(None) as self._round:
                    await self._list_and_watch()
            except TimeoutError:
                continue
            except ApiError as error:
                refused = error.status in (401, 403)
                for subscription in self._subscriptions:
                    if error.status != 410 and not subscription.ended.done():
                        subscription.store.read_failed(error)
            finally:
                watching_since, self._watching_since, self._round = self._watching_since, None, None
                for subscription in self._subscriptions:
                    if subscription.own_list:
                        subscription.own_list.cancel()
                        subscription.own_list = None
            if watching_since is not None and time.monotonic() - watching_since > _STABLE_WATCH_SECONDS:
                backoff.reset()
                refused_backoff.reset()
            # A new store does not wait out the back-off of the others.
            await wait_at_most(self._subscribed, (refused_backoff if refused else backoff).next())

    async def _list_and_watch(self) -> None:
        version: str | None = await self._relist()
        self._watching_since = time.monotonic()
        self._start_own_lists()
        while version is not None:
            version = await self._watch(version)

    async def _relist(self) -> str:
        listings = [_Listing(subscription) for subscription in self._subscriptions]
        version = await self._list(self._query, listings)
        for listing in listings:
            listing.commit(self._round_began_at, can_watch=self._can_watch)
        return version

    async def _list(self, query: Query, listings: list[_Listing]) -> str:
        """Returns the list's resourceVersion."""
        # The request names no resourceVersion: any other list may come from a cache that is behind ours.
        async for page in self._api.list_pages(query.path, limit=_PAGE_OBJECTS, **query.params):
            for obj in page.get("items") or ():
                for listing in listings:
                    listing.add(obj, shared=listing is not listings[-1])
        return str(page["metadata"].get("resourceVersion", ""))

    async def _watch(self, version: str) -> str | None:
        """Returns the resourceVersion to resume from, or None if the server ended the watch early."""
        seconds = max(1, round(self._watch_seconds * random.uniform(0.8, 1.1)))
        params: dict[str, str | int] = {
            **self._query.params,
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
        }
        started, subscriptions = time.monotonic(), self._subscriptions
        self._can_watch = False
        async with self._api.watch(self._query.path, params, seconds + _WATCH_GRACE_SECONDS) as events:
            self._can_watch = True
            for subscription in subscriptions:
                if subscription.backlog is None and not subscription.ended.done():
                    subscription.store.watch_started()
            async for event in events:
                obj = event["object"]
                version = obj["metadata"].get("resourceVersion", version)
                if event["type"] != "BOOKMARK":
                    deleted = event["type"] == "DELETED"
                    for subscription in subscriptions:
                        subscription.deliver(deleted, obj, shared=subscription is not subscriptions[-1])
        return version if time.monotonic() - started >= seconds * 0.9 else None

    def _start_own_lists(self) -> None:
        """Lists for each store that missed this round's list. Between rounds, the next relist serves all."""
        if self._watching_since is None:
            return
        self._subscribed.clear()
        for subscription in self._subscriptions:
            if subscription.backlog is not None and subscription.own_list is None:
                name = f"{self._query.resource} list"
                subscription.own_list = asyncio.create_task(self._retry_own_list(subscription), name=name)

    async def _retry_own_list(self, subscription: _Subscription) -> None:
        backoff = Backoff(0.5, 5)
        while not subscription.ended.done():
            try:
                await self._list_for(subscription)
                return
            except ApiError as error:
                if error.status != 410 and not subscription.ended.done():
                    subscription.store.read_failed(error)
            except Exception as error:
                subscription.fail(error)
            await asyncio.sleep(backoff.next())

    async def _list_for(self, subscription: _Subscription) -> None:
        """Lists for one store, and then gives it only the watch events that are newer than that list."""
        began_at, listing = time.monotonic(), _Listing(subscription)
        backlog = subscription.backlog = {}
        version = await self._list(subscription.query, [listing])
        if not version.isdecimal():
            # Kubernetes orders only decimal resourceVersions, and an aggregated API server may use others.
            self.list_again(began_at)
            return
        listing.commit(began_at, can_watch=self._can_watch)
        subscription.own_list_version = int(version)
        for change in backlog.values():
            subscription.apply(change)


def _identify(obj: Json) -> tuple[Name, Version]:
    metadata = obj["metadata"]
    name = (metadata.get("namespace", ""), metadata["name"])
    return name, (metadata.get("uid", ""), metadata.get("resourceVersion", ""))


def _copy(obj: Json) -> Json:
    """A deep copy without recursion, because the API server admits deeper nesting than Python's stack does."""
    root = obj.copy()
    pending: list[Any] = [root]
    while pending:
        container = pending.pop()
        for key, value in container.items() if type(container) is dict else enumerate(container):
            if type(value) is dict or type(value) is list:
                container[key] = copied = value.copy()
                pending.append(copied)
    return root
