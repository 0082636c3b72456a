"""Watches. One gives every change after its version, in order, or ends with 410: it never skips."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from edgecore.localapi.filters import Filter
from edgecore.localapi.forms import Form
from edgecore.localapi.lists import SEND_BYTES, selected
from edgecore.localapi.options import flag, number
from edgecore.localapi.status import Refusal
from edgecore.store import Expired, Store, StoreError
from edgecore.store.history import Change, Cursor
from edgecore.store.queries import START

BOOKMARK_SECONDS = 30.0
MAX_WATCHES = 1024
_MAX_SECONDS = 3600
_STALLED_SECONDS = 60


class Watches:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: set[Cursor] = set()
        self._closing = False

    def close(self) -> None:
        """End every watch cleanly, so that clients resume it when edgecore is back."""
        self._closing = True
        for cursor in self._open:
            cursor.wake.set()

    async def serve(self, request: web.Request, wanted: Filter, form: Form) -> web.StreamResponse:
        query = request.query
        version = number(query, "resourceVersion")
        initial = flag(query, "sendInitialEvents", default=not version)
        if initial or not version:
            version = self._store.state.version
        seconds = min(number(query, "timeoutSeconds") or _MAX_SECONDS, _MAX_SECONDS)
        if len(self._open) >= MAX_WATCHES:
            raise Refusal(429, f"the local API serves at most {MAX_WATCHES} watches at once")
        stream = _Stream(form, flag(query, "allowWatchBookmarks"))
        with self._store.history.follow(wanted.scope.kind, version) as cursor:
            self._open.add(cursor)
            try:
                await stream.response.prepare(request)
                try:
                    if initial:
                        async for _, row in selected(self._store, wanted, version, START):
                            await stream.add("ADDED", form.single(row))
                    if flag(query, "sendInitialEvents"):
                        await stream.bookmark(version, annotations={"k8s.io/initial-events-end": "true"})
                    await self._follow(cursor, wanted, stream, seconds)
                except (Expired, StoreError) as error:
                    await stream.add("ERROR", Refusal(410, str(error)).status)
                await stream.flush()
            except (TimeoutError, ConnectionError):
                if request.transport:
                    request.transport.abort()
            finally:
                self._open.discard(cursor)
        return stream.response

    async def _follow(self, cursor: Cursor, wanted: Filter, stream: "_Stream", seconds: float) -> None:
        now = asyncio.get_running_loop().time
        end_at, bookmark_at = now() + seconds, now() + BOOKMARK_SECONDS
        while True:
            changes = cursor.take(SEND_BYTES)
            for change in changes:
                await stream.change(change, wanted)
            ending = self._closing or now() >= end_at
            if ending or now() >= bookmark_at:
                await stream.bookmark(cursor.version)
                bookmark_at = now() + BOOKMARK_SECONDS
            if ending:
                return
            await stream.flush()
            if changes:
                await asyncio.sleep(0)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(end_at, bookmark_at)):
                    await cursor.wake.wait()


class _Stream:
    """The events of one watch on their way out."""

    def __init__(self, form: Form, bookmarks: bool) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": "application/json"})
        self._form = form
        self._bookmarks = bookmarks
        self._unsent = bytearray()

    async def change(self, change: Change, wanted: Filter) -> None:
        """To a watcher, an object that enters its selector is added, and one that leaves is deleted."""
        old, new = (row if row and wanted.matches(change.key, row.body) else None for row in change[2:])
        if new:
            await self.add("MODIFIED" if old else "ADDED", self._form.single(new))
        elif old:
            await self.add("DELETED", self._form.single(old._replace(version=change.version)))

    async def bookmark(self, version: int, **metadata: Any) -> None:
        if self._bookmarks:
            await self.add("BOOKMARK", self._form.bookmark({"resourceVersion": str(version), **metadata}))

    async def add(self, event_type: str, obj: Any) -> None:
        self._unsent += msgspec.json.encode({"type": event_type, "object": obj}) + b"\n"
        if len(self._unsent) >= SEND_BYTES:
            await self.flush()

    async def flush(self) -> None:
        if self._unsent:
            data, self._unsent = self._unsent, bytearray()
            async with asyncio.timeout(_STALLED_SECONDS):
                await self.response.write(data)
