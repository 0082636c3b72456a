"""The one client for cloudcore's HTTPS port, used by its commands and by other replicas.

The server must prove the name CLOUD_NAME, whatever address leads to it.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from yarl import URL

from kubetether.errors import UserError
from kubetether.network_errors import describe_network_error
from proto.join import MAX_REPLY_BYTES, ErrorReply
from proto.names import CLOUD_NAME

_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=5)
_ANSWER_SECONDS = 60


@asynccontextmanager
async def call_cloud(
    urls: Sequence[str],
    target: str,
    tls: ssl.SSLContext,
    authorization: str | None = None,
    body: bytes | None = None,
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Gets an encoded path and query from the first address that proves to be cloudcore, or posts `body` there.

    The response's body is unread.
    """
    headers = {"Authorization": authorization} if authorization else {}
    failures = []
    async with aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers) as session:
        for url in urls:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    response = await session.request(
                        "GET" if body is None else "POST",
                        URL(url + target, encoded=True),
                        data=body,
                        ssl=tls,
                        server_hostname=CLOUD_NAME,
                        allow_redirects=False,
                    )
            except (aiohttp.ClientError, OSError) as error:
                failures.append(f"{url} ({_cause(error)})")
                continue
            try:
                yield response
            finally:
                response.close()
            return
    raise UserError(
        f"cannot reach cloudcore at {' or '.join(failures)}",
        "check that cloudcore is running, or give --server an address that leads to its --listen port, "
        "such as a `kubectl port-forward`",
    )


@asynccontextmanager
async def open_websocket(
    url: str, tls: ssl.SSLContext, *, connect_seconds: float, max_message_bytes: int
) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    """Raises aiohttp.ClientError or OSError if it cannot connect. Leaving drops the connection at once."""
    async with aiohttp.ClientSession() as session:
        async with asyncio.timeout(connect_seconds):
            socket = await session.ws_connect(
                url, ssl=tls, server_hostname=CLOUD_NAME, max_msg_size=max_message_bytes
            )
        yield socket


async def read_error_reply(response: aiohttp.ClientResponse) -> ErrorReply:
    """The cause and remedy in an error response, or generic ones if its body has none."""
    try:
        if (response.content_length or MAX_REPLY_BYTES) < MAX_REPLY_BYTES:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return msgspec.json.decode(await response.read(), type=ErrorReply)
    except (msgspec.DecodeError, UnicodeError, aiohttp.ClientError, OSError):
        pass
    return ErrorReply(
        "Unavailable", f"cloudcore answered HTTP {response.status}", "see its log and its version"
    )


def _cause(error: Exception) -> str:
    """The common wording, except where the failure says something about cloudcore's port."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not that of this cluster's cloudcore"
    if isinstance(error, aiohttp.ClientSSLError):
        return "it does not speak cloudcore's HTTPS"
    could_not_connect = isinstance(error, aiohttp.ClientConnectorError) and error.errno
    if could_not_connect or isinstance(error, TimeoutError | aiohttp.ClientConnectorDNSError):
        return describe_network_error(error)
    return "it closed the connection, as it does if it does not know the CA of the client certificate"
