"""The part of OCI's distribution API that containerd needs to resolve a name.

Any local process can reach loopback, and could take the port while edgecore is stopped. So each side proves itself,
with the two certificates that edgecore and the kubelet use between them.
"""

import logging
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from bus.registry.errors import ImageError
from bus.tls import ignore_dates
from edgecore.images.containerd.top_document import TopDocument
from edgecore.localapi.certificate import KUBELET_CLIENT_FILE, SERVING_FILE
from edgecore.localapi.connections import serve_https
from kubetether.logs import printable
from proto.work.image_names import ImageReference, parse_reference

log = logging.getLogger(__name__)

Resolve = Callable[[ImageReference], Awaitable[TopDocument]]

PROBE_REPOSITORY = "kubetether/mirror-probe"  # `edgecore doctor` pulls it, and nothing is sent for it
PROBE_ANSWER = "the mirror answers"

_MANIFEST_PATH = re.compile(r"/v2/(?P<repository>.+)/manifests/(?P<version>[^/]+)")
_MAX_CONNECTIONS = 128
_MAX_CAUSE_LENGTH = 500
# containerd repeats a request after a 429, 500, 503 or 504, and reports a 404 without its reason.
_FAILED = 502


@asynccontextmanager
async def serve_mirror(
    resolve: Resolve, listen: tuple[str, int], data_dir: Path
) -> AsyncIterator[tuple[str, int]]:
    """Yields the address. The local API must have made the certificates. Raises UserError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    ignore_dates(context)
    context.load_cert_chain(data_dir / SERVING_FILE)
    try:
        context.load_verify_locations(data_dir / KUBELET_CLIENT_FILE)
    except OSError:
        log.warning("the image mirror accepts no client, because %s cannot be read", KUBELET_CLIENT_FILE)

    async def handle(request: web.Request) -> web.Response:
        return await _answer(request, resolve)

    async with serve_https(
        handle,
        listen,
        context,
        name="the image mirror",
        remedy="give --mirror-listen a free port",
        max_connections=_MAX_CONNECTIONS,
    ) as address:
        yield address


async def _answer(request: web.Request, resolve: Resolve) -> web.Response:
    if request.method not in ("GET", "HEAD"):
        return _error(405, "UNSUPPORTED", "the mirror is read-only")
    if request.path in ("/v2", "/v2/"):
        return web.json_response({})
    if not (found := _MANIFEST_PATH.fullmatch(request.path)):
        return _error(403, "DENIED", "the mirror serves only manifests, because it unpacks layers itself")
    try:
        reference = _reference(request.query.get("ns", ""), found["repository"], found["version"])
    except ValueError as error:
        return _error(400, "NAME_INVALID", f"this is not an image's name: {error}")
    if reference.repository == PROBE_REPOSITORY:
        return _error(_FAILED, "UNAVAILABLE", PROBE_ANSWER)
    try:
        document = await resolve(reference)
    except ImageError as error:
        return _error(_FAILED, "UNAVAILABLE", str(error))
    headers = {"Content-Type": document.media_type, "Docker-Content-Digest": document.digest}
    return web.Response(body=document.body, headers=headers)


def _reference(registry: str, repository: str, version: str) -> ImageReference:
    if not registry:
        raise ValueError("`?ns=` does not name its registry")
    reference = parse_reference(f"{registry}/{repository}{'@' if ':' in version else ':'}{version}")
    if reference.repository != repository:
        raise ValueError("`?ns=` is not HOST or HOST:PORT")
    return reference


def _error(status: int, code: str, cause: str) -> web.Response:
    """containerd asks with HEAD, so only the status line's reason reaches the pod's events."""
    message = printable(cause, _MAX_CAUSE_LENGTH)
    reason = "edgecore: " + message.encode("ascii", "replace").decode()
    return web.json_response({"errors": [{"code": code, "message": message}]}, status=status, reason=reason)
