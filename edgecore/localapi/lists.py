"""Lists. Each is of one version, also across its pages, and is sent as it is read."""

import asyncio
import base64
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from edgecore.localapi.filters import Filter
from edgecore.localapi.forms import Form
from edgecore.localapi.options import number
from edgecore.localapi.status import Refusal
from edgecore.store import Expired, Store, StoreError
from edgecore.store.queries import START, Place
from edgecore.store.schema import Row
from proto.items import Key

SEND_BYTES = 128 * 1024
_TIMEOUT_SECONDS = 600


async def selected(
    store: Store, wanted: Filter, version: int, start: Place
) -> AsyncIterator[tuple[Place, Row]]:
    """The matching objects after `start`, as they were at `version`."""
    after: Place | None = start
    while after:
        rows, after = store.piece(wanted.scope, after, version)
        for place, row in rows.items():
            if wanted.matches(Key(wanted.scope.kind, *place), row.body):
                yield place, row
        if after:
            await asyncio.sleep(0)


async def serve_list(request: web.Request, store: Store, wanted: Filter, form: Form) -> web.StreamResponse:
    limit = number(request.query, "limit")
    version, last = _starting_point(request, store)
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    metadata = {"resourceVersion": str(version)}
    # The metadata goes last, as only then is it known whether there is another page.
    unsent = bytearray(msgspec.json.encode(form.head())[:-1] + f',"{form.members_field}":['.encode())
    count = 0
    try:
        with store.history.follow(wanted.scope.kind, version):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                async for place, row in selected(store, wanted, version, last):
                    if limit and count == limit:
                        token = base64.urlsafe_b64encode(msgspec.json.encode((version, last)))
                        metadata["continue"] = token.decode()
                        break
                    if len(unsent) >= SEND_BYTES:
                        await response.prepare(request)
                        await response.write(bytes(unsent))
                        unsent.clear()
                    unsent += (b"," if count else b"") + msgspec.json.encode(form.member(row))
                    count, last = count + 1, place
                unsent += b'],"metadata":' + msgspec.json.encode(metadata) + b"}\n"
                if not response.prepared:
                    return web.Response(body=unsent, content_type="application/json")
                await response.write(bytes(unsent))
    except (Expired, StoreError, TimeoutError, ConnectionError):
        if not response.prepared:
            raise
        # The status line has gone, so only a broken connection can say that this is not the whole list.
        if request.transport:
            request.transport.abort()
    return response


def _starting_point(request: web.Request, store: Store) -> tuple[int, Place]:
    version = number(request.query, "resourceVersion")
    if token := request.query.get("continue"):
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(token), type=tuple[int, Place])
        except (ValueError, msgspec.DecodeError) as error:
            raise Refusal(400, "the continue token is not valid; list again without it") from error
    exact = request.query.get("resourceVersionMatch") == "Exact"
    return version if exact else store.state.version, START
