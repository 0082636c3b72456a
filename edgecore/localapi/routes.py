"""Handles each request to the node's own listener: checks the token, and passes it to a write or a read."""

import hmac
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from bus.metrics import PAGE_HEADERS, metrics_page, status_label
from edgecore.localapi.errors import StatusError, store_errors_as_status
from edgecore.localapi.reads import ReadServer, accepted_format
from edgecore.localapi.refusals import Refusals
from edgecore.localapi.request_info import parse_request, path_segments
from edgecore.localapi.watches import WatchHook
from edgecore.localapi.writes import ReadGuard, ReadRequest, WriteRoutes, serve_write
from edgecore.metrics import API_ERRORS, EDGE_REGISTRY
from edgecore.store import Store

# A GET route outside the Kubernetes API. It takes the query and returns a JSON document.
ExtraRoute = Callable[[Mapping[str, str]], Awaitable[object]]


class RequestRouter:
    def __init__(
        self,
        store: Store,
        token: str,
        node: str,
        writes: WriteRoutes,
        read_guard: ReadGuard,
        extra_routes: Mapping[str, ExtraRoute],
        refusals: Refusals,
        on_kubelet_watch: WatchHook | None,
    ) -> None:
        self._on_kubelet_watch = on_kubelet_watch
        self._refusals = refusals
        self._extra_routes = extra_routes
        self.reads = ReadServer(store)
        self._store = store
        self._token = token.encode()
        self._writes = writes
        self._node = node
        self._read_guard = read_guard

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            with store_errors_as_status():
                response = await self._respond(request)
        except StatusError as error:
            self._refusals.on_response(request, error)
            API_ERRORS.labels(status_label(error.code)).inc()
            return await self.reads.send_json(request, error.status, error.code, error.headers)
        self._refusals.on_response(request, None)
        return response

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        if request.method == "GET" and request.path in ("/healthz", "/livez", "/readyz"):
            if request.path == "/readyz":
                self._store.check()
                self.reads.require_synced()
            return web.Response(text="ok")
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(errors="replace"), self._token):
            remedy = "use the kubeconfig in edgecore's data folder"
            if not token and request.headers.get("User-Agent", "").startswith("kubelet/"):
                remedy += ", and set `rotateCertificates: false`, without which a kubelet sends no token"
            raise StatusError(401, f"Unauthorized: {remedy}")
        segments = path_segments(request)
        target = parse_request(segments, request.query)
        is_in_memory = target and target.name == self._node and ("GET", target.resource) in self._writes
        if request.method != "GET" or is_in_memory:
            code, answer, headers = await serve_write(request, target, self._writes)
            return await self.reads.send_json(request, answer, code, headers)
        if request.path == "/metrics":
            return web.Response(body=metrics_page(EDGE_REGISTRY), headers=PAGE_HEADERS)
        if extra_route := self._extra_routes.get(request.path):
            return await self.reads.send_json(request, await extra_route(request.query))
        if target is None:
            return await self.reads.serve_discovery(request, segments)
        accepted_as = accepted_format(request, target)
        fields, user_agent = request.query.get("fieldSelector", ""), request.headers.get("User-Agent", "")
        runs_pods = await self._read_guard(
            ReadRequest(f"{target.api_version}/{target.plural}", fields, user_agent)
        )
        hook = self._on_kubelet_watch if user_agent.startswith("kubelet/") else None
        with self._refusals.reading(user_agent):
            return await self.reads.serve_objects(
                request, target, accepted_as, runs_pods=runs_pods, hook=hook
            )
