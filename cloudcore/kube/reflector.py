"""The list-and-watch loop behind informers. A connection runs one for each resource, namespace and selectors.

A reflector lists once, and then watches from the last resourceVersion that it saw, however the previous watch ended.
It lists again only if the server cannot continue from there, or has lost that history: see `position`.
Watches are short and the server ends them, so one that outlives its timeout shows a stall that nothing else would.

Unlike client-go's shared informer, it keeps no objects: each store keeps only its own parsed form. A store that
joins a running watch therefore gets one list of its own, while the watch goes on for the others.
"""

import asyncio
import math
import random
import time
from collections.abc import Mapping
from typing import Any

from cloudcore.kube.api import Api
from cloudcore.kube.errors import BAD_REPLY, ApiError
from cloudcore.kube.outages import RetryDelay
from cloudcore.kube.position import Position
from cloudcore.kube.restores import is_older
from cloudcore.kube.subscription import Listing, Query, ReflectorStore, Subscription
from proto.selectors import Selector

_PAGE_OBJECTS = 500
_WATCH_GRACE_SECONDS = 3
_STABLE_WATCH_SECONDS = 2  # a watch that lasts this long resets the back-off
# A restore ends no watch unless the API server restarts, so the position is also checked after this many.
_WATCHES_PER_CHECK = 10
_STALE_CACHE = "the API server's watch cache is from before the restore of etcd: restart every API server"


class Reflector:
    """Runs while at least one store is subscribed."""

    def __init__(self, api: Api, query: Query, watch_seconds: float) -> None:
        self._api = api
        self._query = query
        self._watch_seconds = watch_seconds
        self._subscriptions: list[Subscription] = []
        self._wake = asyncio.Event()  # ends the back-off
        self._delay = RetryDelay(api.outages)
        self._attempt: asyncio.Timeout | None = None  # a list or a check, and the watches that follow it
        self._position: Position | None = None  # None if the next attempt must list
        self._list_began_at = -math.inf
        self._can_watch = True  # false from a watch's failure until the server accepts another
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
        subscription = Subscription(store, query, labels)
        self._subscriptions.append(subscription)
        self._wake.set()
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
        if self._list_began_at > newer_than:
            return
        if self._position:
            self._wake.set()
            self._forget_position()
        if self._attempt:
            self._attempt.reschedule(0)
            self._attempt = None

    def _forget_position(self) -> None:
        """The next list serves all stores, so none needs its own."""
        self._position = None
        for subscription in self._subscriptions:
            if subscription.own_list:
                subscription.own_list.cancel()
                subscription.own_list = None

    def _unregister(self) -> None:
        if self._api.reflectors.get(self._query) is self:
            del self._api.reflectors[self._query]

    async def _run(self) -> None:
        self._api.restores.listeners.add(self.list_again)
        try:
            await self._retry_forever()
        except Exception as error:
            self._unregister()
            for subscription in self._subscriptions:
                subscription.fail(error)
        finally:
            self._api.restores.listeners.remove(self.list_again)

    async def _retry_forever(self) -> None:
        while True:
            failure, listed = None, self._position is not None
            self._wake.clear()
            try:
                async with asyncio.timeout(None) as self._attempt:
                    if position := await self._check() if self._position else await self._relist():
                        listed = True
                        await self._follow(position)
            except TimeoutError:
                continue
            except ApiError as error:
                failure = error
                if not _allows_resuming(error):
                    self._forget_position()
                elif self._position:
                    self._can_watch = False
                for subscription in self._subscriptions:
                    subscription.read_failed(error)
            finally:
                self._attempt = None
            await self._delay.wait(self._wake, None if listed else failure)

    async def _check(self) -> Position | None:
        if self._position and not await self._position.still_exists():
            self._forget_position()
        return self._position

    async def _relist(self) -> Position | None:
        self._list_began_at = time.monotonic()
        position = Position(self._api, self._query)
        listings = [Listing(subscription) for subscription in self._subscriptions]
        # An API server that ran through a restore would replay the lost history on a watch.
        cached = await position.cached_version() if self._api.restores.noticed_at > -math.inf else ""
        position.version = await self._list(self._query, listings, position)
        if stale := is_older(position.version, cached):
            self._can_watch = False
        for listing in listings:
            listing.commit(self._list_began_at, can_watch=self._can_watch)
        if stale:
            raise ApiError(0, "StaleWatchCache", _STALE_CACHE)
        if self._attempt:  # or `list_again` has just been called
            self._position = position
            self._start_own_lists()
        return self._position

    async def _list(self, query: Query, listings: list[Listing], position: Position | None = None) -> str:
        """Returns the list's resourceVersion."""
        # The request names no resourceVersion: any other list may come from a cache that is behind ours.
        async for page in self._api.list_pages(query.path, limit=_PAGE_OBJECTS, **query.params):
            for obj in page.get("items") or ():
                if position:
                    position.note(obj)
                for listing in listings:
                    listing.add(obj, shared=listing is not listings[-1])
        return str(page["metadata"].get("resourceVersion", ""))

    async def _follow(self, position: Position) -> None:
        """Returns when a watch ends early, or the position is lost."""
        while True:
            for _ in range(_WATCHES_PER_CHECK):
                if not await self._watch(position):
                    return
            if position.version.isdecimal() and not await self._check():
                return

    async def _watch(self, position: Position) -> bool:
        """Returns whether the watch lasted for its whole timeout."""
        seconds = max(1, round(self._watch_seconds * random.uniform(0.8, 1.1)))
        params: dict[str, str | int] = {
            **self._query.params,
            "resourceVersion": position.version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
        }
        subscriptions, accepted_at = self._subscriptions, math.inf
        self._can_watch = False
        try:
            async with self._api.watch(self._query.path, params, seconds + _WATCH_GRACE_SECONDS) as events:
                self._can_watch, accepted_at = True, time.monotonic()
                for subscription in subscriptions:
                    if subscription.backlog is None and not subscription.ended.done():
                        subscription.store.watch_started()
                async for event in events:
                    obj = event["object"]
                    position.version = obj["metadata"].get("resourceVersion", position.version)
                    if event["type"] != "BOOKMARK":
                        deleted = event["type"] == "DELETED"
                        position.note(obj, deleted=deleted)
                        for subscription in subscriptions:
                            subscription.deliver(deleted, obj, shared=subscription is not subscriptions[-1])
        except ApiError as error:
            if self._can_watch and error.status == 500:
                self._forget_position()  # a change that the server cannot send would end every later watch
            raise
        finally:
            lasted_seconds = time.monotonic() - accepted_at
            if lasted_seconds >= min(_STABLE_WATCH_SECONDS, seconds * 0.9):
                self._delay.reset()
        return lasted_seconds >= seconds * 0.9

    def _start_own_lists(self) -> None:
        """Lists for each store that missed the reflector's list, unless another is due that serves all."""
        if self._position is None:
            return
        for subscription in self._subscriptions:
            if subscription.backlog is not None and subscription.own_list is None:
                name = f"{self._query.resource} list"
                subscription.own_list = asyncio.create_task(self._retry_own_list(subscription), name=name)
        if self._attempt:
            self._wake.clear()

    async def _retry_own_list(self, subscription: Subscription) -> None:
        delay = RetryDelay(self._api.outages)
        while not subscription.ended.done():
            try:
                await self._list_for(subscription)
                return
            except ApiError as error:
                subscription.read_failed(error)
                await delay.wait(asyncio.Event(), error)
            except Exception as error:
                subscription.fail(error)

    async def _list_for(self, subscription: Subscription) -> None:
        """Lists for one store, and then gives it only the watch events that are newer than that list."""
        began_at, listing = time.monotonic(), Listing(subscription)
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


def _allows_resuming(error: ApiError) -> bool:
    """Whether the error says nothing against the version that was asked for, or against the kind."""
    if error.reason == BAD_REPLY or "too large resource version" in error.message.lower():
        return False
    return error.status == 401 or (error.transient and error.status != 404)
