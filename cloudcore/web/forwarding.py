"""Passes a GET on to the replica that serves a node. That replica takes this one's word for the caller."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from aiohttp import web

from bus.tls import client_context
from cloudcore.trust.https_client import call_cloud, read_error_reply
from cloudcore.trust.keyring import Keyring
from cloudcore.trust.refusals import RequestRefused
from kubetether.errors import UserError

USER_PARAM = "user"  # set by a replica that forwards a request, and read from no other caller


@asynccontextmanager
async def forward_get(
    request: web.Request, keyring: Keyring, owner_url: str, user: str
) -> AsyncIterator[aiohttp.StreamReader]:
    """Yields the body of a 200, and otherwise raises RequestRefused."""
    target = str(request.rel_url.update_query({USER_PARAM: user}))
    credentials = keyring.credentials
    tls = client_context(credentials.bundle, credentials)
    async with AsyncExitStack() as stack:
        try:
            answer = await stack.enter_async_context(call_cloud([owner_url], target, tls))
        except UserError as error:
            cause = f"another replica serves the node, and this one {error.cause}"
            raise RequestRefused(503, "Unavailable", cause, "let the replicas reach each other") from None
        if answer.status != 200:
            refusal = await read_error_reply(answer)
            raise RequestRefused(answer.status, refusal.code, refusal.cause, refusal.remedy)
        yield answer.content
