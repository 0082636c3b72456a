"""Watch requests. A watch delivers every change after its resourceVersion in order, or ends with an error."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from bus.timer import DeadlineTimer
from edgecore.localapi.errors import StatusError
from edgecore.localapi.formats import ResponseFormat
from edgecore.localapi.lists import ObjectSelection
from edgecore.localapi.query import query_flag, query_number
from edgecore.localapi.sending import ResponseWriter
from edgecore.store import Expired, Store, StoreError, Withheld
from edgecore.store.history import Change, Cursor
from edgecore.store.queries import START, Position
from edgecore.store.schema import Row

BOOKMARK_SECONDS = 30.0
MAX_WATCHES = 1024
_MAX_SECONDS = 3600
_PART_BYTES = 128 * 1024

_encode_lines = msgspec.json.Encoder().encode_lines

# Called each time that a watch has been sent the changes up to its cursor, with whether the watch has just opened or
# was sent an event. It may send events of its own, and set the cursor's `wake` to be called again.
WatchHook = Callable[["WatchStream", Cursor, bool], Awaitable[None]]


class WatchStop:
    """Ends one watch with an error. No object is sent after `stop`, not even one of the commit that caused it."""

    def __init__(self) -> None:
        self.wake = asyncio.Event()
        self._error: StatusError | None = None

    def stop(self, error: StatusError) -> None:
        self._error = error
        self.wake.set()

    def check(self) -> None:
        if self._error:
            raise self._error


class WatchServer:
    def __init__(self, store: Store, max_watches: int) -> None:
        self._store = store
        self._max_watches = max_watches
        self._open: set[Cursor] = set()
        self._closing = False

    def close(self) -> None:
        """End every watch cleanly, so that clients resume it when edgecore is back."""
        self._closing = True
        for cursor in self._open:
            cursor.wake.set()

    async def serve(
        self,
        request: web.Request,
        selection: ObjectSelection,
        response_format: ResponseFormat,
        writer: ResponseWriter,
        stop: WatchStop,
        hook: WatchHook | None = None,
    ) -> web.StreamResponse:
        query = request.query
        version = query_number(query, "resourceVersion")
        initial = query_flag(query, "sendInitialEvents", default=not version)
        if initial or not version:
            version = self._store.state.version
        seconds = min(query_number(query, "timeoutSeconds") or _MAX_SECONDS, _MAX_SECONDS)
        if len(self._open) >= self._max_watches:
            raise StatusError(429, f"the local API serves at most {self._max_watches} watches at once")
        bookmarks = query_flag(query, "allowWatchBookmarks")
        stream = WatchStream(selection, response_format, writer, stop, bookmarks)
        with self._store.history.follow(selection.object_filter.scope.kind, version) as cursor:
            self._open.add(cursor)
            stop.wake = cursor.wake
            try:
                try:
                    if initial:
                        await stream.send_initial(version)
                    await writer.start()
                    if query_flag(query, "sendInitialEvents"):
                        await stream.bookmark(version, annotations={"k8s.io/initial-events-end": "true"})
                    await self._follow(cursor, stream, seconds, hook)
                except (Expired, StoreError) as error:
                    if isinstance(error, StoreError) and not writer.response.prepared:
                        raise
                    await stream.send_event("ERROR", self._final_error(selection, error).status)
                except StatusError as error:
                    if not writer.response.prepared:
                        raise
                    await stream.send_event("ERROR", error.status)
            except ConnectionError:
                writer.abort()
            finally:
                self._open.discard(cursor)
        return writer.response

    def _final_error(self, selection: ObjectSelection, error: Exception) -> StatusError:
        """410 makes a watcher relist. While the list would lack a damaged object, it gets 503 instead."""
        try:
            self._store.require_undamaged(selection.object_filter.scope)
        except Withheld as withheld:
            return StatusError(503, str(withheld))
        return StatusError(410, str(error))

    async def _follow(
        self, cursor: Cursor, stream: "WatchStream", seconds: float, hook: WatchHook | None
    ) -> None:
        now = asyncio.get_running_loop().time
        end_at, bookmark_at = now() + seconds, now() + BOOKMARK_SECONDS
        is_new = True
        with closing(DeadlineTimer(cursor.wake.set)) as timer:
            while True:
                has_events = await stream.send_changes(cursor)
                if hook:
                    await hook(stream, cursor, is_new or has_events)
                is_new = False
                ending = self._closing or now() >= end_at
                if ending or now() >= bookmark_at:
                    await stream.bookmark(cursor.version)
                    bookmark_at = now() + BOOKMARK_SECONDS
                if ending:
                    return
                timer.set(min(end_at, bookmark_at))
                await (asyncio.sleep(0) if cursor.is_behind else cursor.wake.wait())


class WatchStream:
    """The events of one watch. Only the encoded part stays in memory while the client is slow."""

    def __init__(
        self,
        selection: ObjectSelection,
        response_format: ResponseFormat,
        writer: ResponseWriter,
        stop: WatchStop,
        bookmarks: bool,
    ) -> None:
        self.scope = selection.object_filter.scope
        self._selection = selection
        self._form = response_format
        self._writer = writer
        self._stop = stop
        self._bookmarks = bookmarks

    async def send_initial(self, version: int) -> None:
        def next_part(after: Position) -> tuple[bytes, Position | None]:
            self._stop.check()
            rows, end = self._selection.chunk(version, after)
            return _encode_lines(
                [{"type": "ADDED", "object": self._form.single(row)} for _, row in rows]
            ), end

        after: Position | None = START
        while after:
            after = await self._writer.send(partial(next_part, after))
            await asyncio.sleep(0)

    async def send_changes(self, cursor: Cursor) -> bool:
        """Returns whether there was an event."""

        def next_part() -> tuple[bytes, tuple[int, bool]]:
            self._stop.check()
            changes, version = cursor.peek(_PART_BYTES)
            events = self._events(changes)
            return _encode_lines(events), (version, bool(events))

        cursor.wake.clear()
        cursor.version, has_events = await self._writer.send(next_part)
        return has_events

    async def send_modified(self, row: Row) -> None:
        """For an object in the scope. Nothing is sent unless the watch selects it."""
        if self._selection.object_filter.selects(row.body):
            await self.send_event("MODIFIED", self._form.single(row))

    async def bookmark(self, version: int, **metadata: Any) -> None:
        if self._bookmarks:
            await self.send_event(
                "BOOKMARK", self._form.bookmark({"resourceVersion": str(version), **metadata})
            )

    async def send_event(self, event_type: str, obj: Any) -> None:
        await self._writer.send(lambda: (_encode_lines([{"type": event_type, "object": obj}]), None))

    def _events(self, changes: list[Change]) -> list[dict[str, Any]]:
        """To a watcher, an object that enters its selector is added, and one that leaves is deleted."""
        object_filter, single = self._selection.object_filter, self._form.single
        in_scope, selects = object_filter.scope.contains, object_filter.selects
        events = []
        for change in changes:
            if not in_scope(change.key):
                continue
            old = change.old if change.old and selects(change.old.body) else None
            if change.new and selects(change.new.body):
                events.append({"type": "MODIFIED" if old else "ADDED", "object": single(change.new)})
            elif old:
                events.append({"type": "DELETED", "object": single(Row(change.version, old.body))})
        return events
