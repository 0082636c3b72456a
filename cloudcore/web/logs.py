"""The route that serves a container's log. If another replica serves the node, the request is forwarded to it.

The body is the log and nothing else. An interrupted log lacks HTTP's last chunk, which every client notices.
"""

import asyncio
import logging
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import aiohttp
import msgspec
from aiohttp import web

from bus.streams import AsyncStream
from bus.tls import client_context
from cloudcore.desired.nodes import NodeCache
from cloudcore.ha.shards import ShardBalancer
from cloudcore.hub.streams import NodeStreams
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import PODS
from cloudcore.kube.watch_namespaces import NOT_WATCHED, REMEDY, not_watched_cause
from cloudcore.trust.delegated_auth import DelegatedAuth, ResourceAttributes
from cloudcore.trust.https_client import call_cloud, read_error_reply
from cloudcore.trust.keyring import Keyring
from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.fair_share import FairShare
from kubetether.errors import UserError
from kubetether.logs import printable
from proto.join import ErrorReply
from proto.json_struct import Json
from proto.limits import MAX_LOGS
from proto.streams.logs import LOGS_SERVICE, LogRequest
from proto.streams.stream import ResetReason, StreamError

log = logging.getLogger(__name__)

Read = Callable[[], Awaitable[bytes]]

_MAX_READERS = 256
_FIRST_ANSWER_SECONDS = 30
_CALLER_CHECK_SECONDS = 0.5
_STREAM_WAIT_SECONDS = 10
_STREAM_RETRY_SECONDS = 0.1
_USER_PARAM = "user"  # set by a replica that forwards a request, and read from no other caller
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_DEFAULT_CONTAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"


class LogRoute:
    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        auth: DelegatedAuth,
        keyring: Keyring,
        shards: ShardBalancer,
        streams: NodeStreams,
    ) -> None:
        self._api = api
        self._nodes = nodes
        self._auth = auth
        self._keyring = keyring
        self._shards = shards
        self._streams = streams
        self._readers = FairShare(_MAX_READERS)
        self._node_readers = FairShare(MAX_LOGS)

    def add_to(self, app: web.Application) -> None:
        app.router.add_get("/v1/logs/{namespace}/{pod}", self._answer, allow_head=False)
        app.on_shutdown.append(self._cancel_readers)

    async def _cancel_readers(self, app: web.Application) -> None:
        """A followed log would otherwise delay the shutdown, and with it the handover."""
        self._readers.cancel_all()

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        try:
            async with self._open(request) as read:
                return await _copy(read, request)
        except RequestRefused as refused:
            body = msgspec.json.encode(ErrorReply(refused.code, refused.cause, refused.remedy))
            return web.Response(status=refused.status, body=body, content_type="application/json")

    @asynccontextmanager
    async def _open(self, request: web.Request) -> AsyncIterator[Read]:
        namespace, name = request.match_info["namespace"], request.match_info["pod"]
        if not (_NAME.fullmatch(namespace) and _NAME.fullmatch(name)):
            cause = f"{printable(f'{namespace}/{name}')} is not a pod's name"
            raise RequestRefused(400, "BadRequest", cause, "see `kubectl get pods`")
        tail, follow, previous = (
            _tail_param(request),
            _boolean_param(request, "follow"),
            _boolean_param(request, "previous"),
        )
        # A replica that forwards a request has already authorized the caller.
        if forwarded := self._auth.is_replica(request):
            user = request.query.get(_USER_PARAM, "")
        else:
            user = await self._auth.require(
                request, ResourceAttributes("get", "pods", "log", namespace, name)
            )
            log.info("%s asks for the log of pod %s/%s", printable(user), namespace, name)
        pod = await self._find_pod(namespace, name)
        container, node = _container_of(pod, request.query.get("container", "")), self._node_of(pod)
        asked = LogRequest(namespace, name, pod["metadata"]["uid"], container, tail, follow, previous)

        async with AsyncExitStack() as stack:
            stack.enter_context(self._readers.hold(request.task, user, "logs are being read"))
            if owner_url := self._shards.owner_url(node):
                if forwarded:
                    raise _offline_error(node)
                yield await stack.enter_async_context(self._forward(request, owner_url, user))
                return
            what = f"logs of node {node} are being read"
            stack.enter_context(self._node_readers.hold(request.task, user, what, group=node))
            try:
                stream = await self._open_stream(stack, node, asked)
                stream.close_write_soon()
                await asyncio.wait_for(stream.accepted(), _FIRST_ANSWER_SECONDS)
            except TimeoutError:
                cause = f"node {node} did not answer within {_FIRST_ANSWER_SECONDS} s"
                raise RequestRefused(504, "Offline", cause, "check its link, then try again") from None
            except StreamError as error:
                raise _refusal_of(node, error) from None
            yield stream.read

    async def _open_stream(self, stack: AsyncExitStack, node: str, asked: LogRequest) -> AsyncStream:
        """The stream of a reader that has left counts until the node has ended it too, so this may have to wait."""
        # A followed log may be silent for ever. It ends when its reader leaves.
        opening = partial(self._streams.open, node, LOGS_SERVICE, asked.encode(), idle_seconds=math.inf)
        for _ in range(int(_STREAM_WAIT_SECONDS / _STREAM_RETRY_SECONDS)):
            try:
                return stack.enter_context(opening())
            except StreamError as error:
                if error.reason != ResetReason.BUSY:
                    raise
            await asyncio.sleep(_STREAM_RETRY_SECONDS)
        return stack.enter_context(opening())

    @asynccontextmanager
    async def _forward(self, request: web.Request, owner_url: str, user: str) -> AsyncIterator[Read]:
        target = str(request.rel_url.update_query({_USER_PARAM: user}))
        credentials = self._keyring.credentials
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
            yield answer.content.readany

    async def _find_pod(self, namespace: str, name: str) -> Json:
        if not self._api.watches(namespace):
            raise RequestRefused(404, NOT_WATCHED, not_watched_cause([namespace]), REMEDY)
        try:
            pod = await self._api.find(PODS.path(namespace, name))
        except ApiError as error:
            cause = f"cloudcore cannot read the pod: {error}"
            raise RequestRefused(503, "Unavailable", cause, "check its rights and the API server") from None
        if pod is None:
            cause = f"there is no pod {name} in namespace {namespace}"
            raise RequestRefused(404, "NotFound", cause, "see `kubectl get pods -A`")
        return pod

    def _node_of(self, pod: Json) -> str:
        name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
        if not node:
            raise RequestRefused(409, "NoLog", f"pod {name} is on no node yet", "see `kubectl describe pod`")
        if not self._nodes.informer.loaded.is_set():
            raise RequestRefused(503, "Unavailable", "cloudcore has not loaded the Nodes yet", "try again")
        if node not in self._nodes.edges:
            cause = f"pod {name} is on {node}, which is not an edge node"
            raise RequestRefused(409, "NoLog", cause, "use `kubectl logs`")
        return str(node)


def _offline_error(node: str) -> RequestRefused:
    return RequestRefused(
        503, "Offline", f"node {node} is offline", "its logs stay on it: try again when it is Ready"
    )


def _refusal_of(node: str, error: StreamError) -> RequestRefused:
    if error.reason == ResetReason.OFFLINE:
        return _offline_error(node)
    cause = f"on node {node}, {printable(error.cause, 500)}"
    if error.reason == ResetReason.BUSY:
        return RequestRefused(429, "Busy", cause, "end one of them, then try again")
    return RequestRefused(409, "NoLog", cause, "see `kubectl describe pod`, and edgecore's --pod-logs-dir")


async def _copy(read: Read, request: web.Request) -> web.StreamResponse:
    headers = {"Content-Type": "text/plain", "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
    response = web.StreamResponse(headers=headers)
    with suppress(StreamError, aiohttp.ClientError, OSError):
        await response.prepare(request)
        # aiohttp tells a handler that its caller has gone only when it writes, and a log can be silent.
        while request.transport and not request.transport.is_closing():
            try:
                async with asyncio.timeout(_CALLER_CHECK_SECONDS):
                    data = await read()
            except TimeoutError:
                continue
            if not data:
                return response
            await response.write(data)
    if request.transport:
        request.transport.close()
    return response


def _container_of(pod: Json, asked: str) -> str:
    name, spec = pod["metadata"]["name"], pod["spec"]
    lists = ("containers", "initContainers", "ephemeralContainers")
    names: list[str] = [container["name"] for field in lists for container in spec.get(field) or ()]
    default = (pod["metadata"].get("annotations") or {}).get(_DEFAULT_CONTAINER_ANNOTATION, "")
    if (chosen := asked or default) in names:
        return chosen
    if not asked and len(spec["containers"]) == 1:
        return names[0]
    cause = f"pod {name} has " + (f"no container {printable(asked)}" if asked else "several containers")
    raise RequestRefused(400, "BadRequest", cause, f"choose one of {', '.join(names)} with -c")


def _tail_param(request: web.Request) -> int | None:
    text = request.query.get("tail")
    if text is not None and not re.fullmatch(r"[0-9]{1,9}", text):
        raise RequestRefused(400, "BadRequest", "tail is not a number of up to 9 digits", "correct it")
    return None if text is None else int(text)


def _boolean_param(request: web.Request, name: str) -> bool:
    text = request.query.get(name, "false")
    if text not in ("true", "false"):
        raise RequestRefused(400, "BadRequest", f"{name} is neither true nor false", "correct it")
    return text == "true"
