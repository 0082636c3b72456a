"""The service that passes the requests of a node's pods to the API server, each with the pod's own token.

The API server checks the token and the pod's rights. cloudcore checks only that the token names a pod of this
node, so that a stolen device cannot use it to reach the API server as anyone else.
"""

import asyncio
import re
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from urllib.parse import unquote

import aiohttp
import msgspec
from prometheus_client import Counter

from bus.metrics import status_label
from bus.streams import AsyncStream, copying_input
from cloudcore.controllers.budgets import NodeBudgets
from cloudcore.controllers.pods.ownership import Ownership
from cloudcore.desired.state import DesiredState
from cloudcore.hub.streams import NodeService
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.pod_requests import PodResponse, send_as_pod
from kubetether.network_errors import describe_network_error
from kubetether.rates import TokenBucket
from proto.items import Key
from proto.limits import KIB, MIB
from proto.streams.api import (
    DEFLATE_WINDOW_BITS,
    IDLE_SECONDS,
    MAX_BODY_BYTES,
    ApiRequest,
    ApiResponse,
    pod_of_token,
    response_headers,
)
from proto.streams.stream import ResetReason, StreamError
from proto.sync.status_overlay import POD

REQUESTS = Counter("kubetether_pod_api_requests_total", "Pods' requests to the API server.", ["status"])

_PER_SECOND = 10
_BURST = 300
# Of responses, before they are compressed. edgecore has a lower limit, but a stolen device has none.
_BYTES_PER_SECOND = MIB
_BURST_BYTES = 32 * MIB
_DEFLATE_MEMORY_LEVEL = 5  # with the window, 80 KiB for each open watch
# Past the budget, a response that ends by itself may still send this much, so that a usual request does not hang.
_FINISHING_BYTES = 256 * KIB
_ENDLESS = re.compile(r"[?&](watch|follow)=(?!(false|0)(&|$))|^/(api|apis/[^/]+)/[^/]+/watch/", re.IGNORECASE)

# From a group, a plural, a namespace and a name to the node that owns that object's status, if one is to own it.
StatusOwnerOf = Callable[[str, str, str, str], str | None]


class PodApiProxy:
    def __init__(
        self,
        api: Api,
        desired: DesiredState,
        ownership: Ownership,
        status_owner: StatusOwnerOf,
        budgets: NodeBudgets,
        *,
        enabled: bool,
    ) -> None:
        self.service = NodeService(self._serve, IDLE_SECONDS)
        self._api = api
        self._desired = desired
        self._ownership = ownership
        self._status_owner = status_owner
        self._budgets = budgets
        self._enabled = enabled
        self._rate_limits: dict[str, TokenBucket] = {}
        self._byte_limits: dict[str, TokenBucket] = {}

    def forget(self, node: str) -> None:
        self._rate_limits.pop(node, None)
        self._byte_limits.pop(node, None)

    async def _serve(self, node: str, stream: AsyncStream) -> None:
        stream.accept()
        line, _, body = stream.request.partition(b"\n")
        has_answered = False
        try:
            request = self._admit(node, line)
            if cause := self._budgets.why_not(node):
                await self._refuse_until_room(node, stream, cause)
                return
            async with send_as_pod(
                self._api.transport, request, _read_body(stream) if request.body_follows else body
            ) as response:
                has_answered = True
                await _send_head(stream, ApiResponse(response.status, response_headers(response.headers)))
                limit = self._byte_limits.setdefault(node, TokenBucket(_BYTES_PER_SECOND, _BURST_BYTES))
                is_endless = response.write or _ENDLESS.search(request.target)
                wait = partial(self._budgets.wait_for_room, node)
                await _copy(stream, response, limit, wait, 0 if is_endless else _FINISHING_BYTES)
        except ApiError as error:
            await _send_head(stream, ApiResponse(error.status, refusal=error.message))
        except (OSError, ValueError, aiohttp.ClientError) as error:
            cause = f"cloudcore's request to the API server failed: {describe_network_error(error)}"
            if has_answered:
                raise StreamError(ResetReason.FAILED, cause) from None
            await _send_head(stream, ApiResponse(503, refusal=cause))

    async def _refuse_until_room(self, node: str, stream: AsyncStream, cause: str) -> None:
        """While the stream is open, edgecore refuses its pods' requests by itself."""
        await _send_head(stream, ApiResponse(429, refusal=f"node {node}: {cause}", over_budget=True))
        await self._budgets.wait_for_room(node)

    def _admit(self, node: str, line: bytes) -> ApiRequest:
        if not self._enabled:
            raise ApiError(403, "Forbidden", "cloudcore runs with --no-pod-api")
        if not self._rate_limits.setdefault(node, TokenBucket(_PER_SECOND, _BURST)).take(time.monotonic()):
            raise ApiError(429, "TooManyRequests", f"a node's pods may make {_PER_SECOND} requests a second")
        try:
            request = msgspec.json.decode(line, type=ApiRequest)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, "BadRequest", f"the request is not valid: {error}") from None
        # The server's address may have a path, which a request must not leave.
        segments = [segment for segment in unquote(request.target.partition("?")[0]).split("/") if segment]
        if {".", ".."} & set(segments):
            raise ApiError(400, "BadRequest", "the request's path has a segment . or ..")
        pod = pod_of_token(request.token)
        if not (pod and self._ownership.find(node, Key(POD, pod.namespace, pod.name), pod.uid)):
            if not self._ownership.pods_loaded:
                raise ApiError(503, "ServiceUnavailable", "cloudcore has not loaded the pods yet")
            raise ApiError(401, "Unauthorized", f"the token is not that of a pod on {node}")
        if request.method not in ("GET", "HEAD"):
            self._refuse_others_status(node, segments)
        return request

    def _refuse_others_status(self, node: str, segments: list[str]) -> None:
        """The pods of all shops share one account, so RBAC lets each write the status that another node owns."""
        match segments:
            case ["apis", group, _, "namespaces", namespace, plural, name, "status", *_]:
                owner = self._status_owner(group, plural, namespace, name)
            case ["apis", group, _, plural, name, "status", *_]:
                owner = self._status_owner(group, plural, "", name)
            case _:
                return
        if owner not in (None, node):
            raise ApiError(403, "Forbidden", f"a policy gives this status to another node than {node}")
        if owner is None and any(kind.startswith(f"{group}/") for kind in self._desired.frozen):
            cause = (
                f"cloudcore has not loaded a policy's kind in {group}, so another node may own this status"
            )
            raise ApiError(503, "ServiceUnavailable", cause)


async def _read_body(stream: AsyncStream) -> AsyncIterator[bytes]:
    room_bytes = MAX_BODY_BYTES
    while data := await stream.read():
        if (room_bytes := room_bytes - len(data)) < 0:
            stream.reset("the request's body is too large")
            raise ConnectionResetError
        yield data


async def _send_head(stream: AsyncStream, head: ApiResponse) -> None:
    REQUESTS.labels(status_label(head.status)).inc()
    await stream.write(msgspec.json.encode(head) + b"\n")


async def _copy(
    stream: AsyncStream,
    response: PodResponse,
    limit: TokenBucket,
    wait_for_budget: Callable[[], Awaitable[None]],
    free_bytes: int,
) -> None:
    """After `free_bytes`, it pauses while the node is past its budget. So a watch loses nothing."""

    async def write_input(data: bytes) -> None:
        if response.write:
            await wait_for_budget()
            await response.write(data)

    deflate = zlib.compressobj(wbits=DEFLATE_WINDOW_BITS, memLevel=_DEFLATE_MEMORY_LEVEL)
    with copying_input(stream, write_input if response.write else None):
        while data := await response.read():
            limit.charge(len(data), now := time.monotonic())
            if seconds := limit.debt_seconds(now):
                await asyncio.sleep(seconds)
            packed = deflate.compress(data) + deflate.flush(zlib.Z_SYNC_FLUSH)
            if (free_bytes := free_bytes - len(packed)) < 0:
                await wait_for_budget()
            await stream.write(packed)
