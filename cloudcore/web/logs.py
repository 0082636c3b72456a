"""The route that serves a container's log. If another replica serves the node, the request is forwarded to it.

The body is the log and nothing else.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
from aiohttp import web

from cloudcore.desired.nodes import NodeCache
from cloudcore.ha.shards import ShardBalancer
from cloudcore.hub.streams import NodeStreams
from cloudcore.kube.api import Api
from cloudcore.trust.delegated_auth import DelegatedAuth, ResourceAttributes
from cloudcore.trust.keyring import Keyring
from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.fair_share import FairShare
from cloudcore.web.forwarding import USER_PARAM, forward_get
from cloudcore.web.pod_access import (
    FIRST_ANSWER_SECONDS,
    Read,
    check_pod_name,
    copy_body,
    find_edge_pod,
    no_answer_error,
    open_stream,
)
from kubetether.logs import printable
from proto.join import ErrorReply
from proto.json_struct import Json
from proto.limits import MAX_LOGS
from proto.streams.logs import LOGS_SERVICE, LogRequest
from proto.streams.stream import ResetReason, StreamError

log = logging.getLogger(__name__)

_MAX_READERS = 256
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
                return await copy_body(read, request)
        except RequestRefused as refused:
            body = msgspec.json.encode(ErrorReply(refused.code, refused.cause, refused.remedy))
            return web.Response(status=refused.status, body=body, content_type="application/json")

    @asynccontextmanager
    async def _open(self, request: web.Request) -> AsyncIterator[Read]:
        namespace, name = request.match_info["namespace"], request.match_info["pod"]
        check_pod_name(namespace, name)
        tail, follow, previous = (
            _tail_param(request),
            _boolean_param(request, "follow"),
            _boolean_param(request, "previous"),
        )
        # A replica that forwards a request has already authorized the caller.
        if forwarded := self._auth.is_replica(request):
            user = request.query.get(USER_PARAM, "")
        else:
            user = await self._auth.require(
                request, ResourceAttributes("get", "pods", "log", namespace, name)
            )
            log.info("%s asks for the log of pod %s/%s", printable(user), namespace, name)
        pod, node = await find_edge_pod(self._api, self._nodes, namespace, name)
        container = _container_of(pod, request.query.get("container", ""))
        asked = LogRequest(namespace, name, pod["metadata"]["uid"], container, tail, follow, previous)

        async with AsyncExitStack() as stack:
            stack.enter_context(self._readers.hold(request.task, user, "logs are being read"))
            if owner_url := self._shards.owner_url(node):
                if forwarded:
                    raise _offline_error(node)
                body = await stack.enter_async_context(forward_get(request, self._keyring, owner_url, user))
                yield body.readany
                return
            what = f"logs of node {node} are being read"
            stack.enter_context(self._node_readers.hold(request.task, user, what, group=node))
            try:
                stream = await open_stream(stack, self._streams, node, LOGS_SERVICE, asked.encode())
                stream.close_write_soon()
                await asyncio.wait_for(stream.accepted(), FIRST_ANSWER_SECONDS)
            except TimeoutError:
                raise no_answer_error(node) from None
            except StreamError as error:
                raise _refusal_of(node, error) from None
            yield stream.read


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
