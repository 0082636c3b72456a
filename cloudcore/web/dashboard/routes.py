"""The dashboard's routes: its static files, which are public, and a stream for each view.

A stream needs permission to list the kinds that its view shows, in the namespace of its path or else in all.
It is lines of JSON: first the whole snapshot, and then the changes once a second, or `{}` if there are none.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from aiohttp import web

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.kube.api import Api
from cloudcore.kube.resources import (
    CLUSTER_OBJECT_SYNCS,
    EDGE_ROLLOUTS,
    LEASES,
    NODES,
    OBJECT_SYNCS,
    PIPELINES,
    PRE_PULL_JOBS,
    TASKS,
    Resource,
)
from cloudcore.trust.delegated_auth import DelegatedAuth, ResourceAttributes
from cloudcore.trust.refusals import RequestRefused
from cloudcore.web.dashboard import jobs
from cloudcore.web.dashboard.nodes import NodeViews
from cloudcore.web.dashboard.on_demand import NotLoaded, OnDemandInformers, ViewReads
from cloudcore.web.dashboard.replies import HEADERS, ROOT, StaticFile, error_reply, error_response, page_files
from cloudcore.web.dashboard.rollouts import RolloutViews
from cloudcore.web.dashboard.snapshot import ViewSnapshot
from cloudcore.web.fair_share import FairShare
from kubetether.logs import printable
from proto.json_struct import Json

_MAX_LOGS = 64
_TICK_SECONDS = 1.0
_MAX_TICK_SECONDS = 8.0  # a browser gives up after 12 s of silence
# A large view is drawn less often, so that a stream takes about a twentieth of a CPU.
_REST_FACTOR = 20
_WRITE_SECONDS = 30
_NAMES_CHECK_SECONDS = 5
_LIST_VITALS = ResourceAttributes("list", LEASES.plural, namespace=LEASE_NAMESPACE, group=LEASES.group)
_LIST_ROLLOUTS = ResourceAttributes("list", EDGE_ROLLOUTS.plural, group=EDGE_ROLLOUTS.group)
_NAME = "[a-z0-9][a-z0-9.-]{0,252}"


class _View(NamedTuple):
    draw: Callable[..., ViewSnapshot]
    lists: Sequence[Resource]
    time_dependent: bool = False  # it depends on the clock and the Nodes, so it is drawn at each tick
    names_need: ResourceAttributes | None = None  # `draw` takes `names`: whether the viewer has this right


class Dashboard:
    def __init__(self, api: Api, nodes: NodeCache, desired: DesiredState, auth: DelegatedAuth) -> None:
        self._nodes = nodes
        self._auth = auth
        self._informers = OnDemandInformers(api)
        self._node_views = NodeViews(api, nodes, desired)
        self._rollout_views = RolloutViews(api.watch_namespaces)
        self._streams = FairShare(_MAX_LOGS)

    def add_to(self, app: web.Application) -> None:
        nodes, name, node = self._node_views, f"{{name:{_NAME}}}", f"{{node:{_NAME}}}"
        rollouts, namespace = self._rollout_views, f"{{namespace:{_NAME}}}"
        views = {
            "fleet": _View(nodes.fleet, [NODES], time_dependent=True, names_need=_LIST_VITALS),
            f"fleet/{name}": _View(nodes.node, [NODES], time_dependent=True, names_need=_LIST_VITALS),
            f"fleet/{name}/objects": _View(
                nodes.objects,
                [OBJECT_SYNCS, CLUSTER_OBJECT_SYNCS],
                time_dependent=True,
                names_need=_LIST_ROLLOUTS,
            ),
            "selectors/{selector:[0-9a-f]{2,4000}}": _View(nodes.selected, [NODES], time_dependent=True),
            "rollouts": _View(rollouts.rollouts, [EDGE_ROLLOUTS]),
            f"rollouts/{namespace}": _View(rollouts.rollouts, [EDGE_ROLLOUTS]),
            f"rollouts/{namespace}/{name}": _View(rollouts.rollout, [EDGE_ROLLOUTS]),
            "prepulls": _View(jobs.pre_pulls, [PRE_PULL_JOBS]),
            f"prepulls/{name}": _View(jobs.pre_pull, [PRE_PULL_JOBS]),
            "pipelines": _View(jobs.pipelines, [PIPELINES]),
            f"pipelines/{name}": _View(jobs.pipeline, [PIPELINES, TASKS]),
            f"pipelines/{name}/{{number:[0-9]{{1,4}}}}/{node}": _View(jobs.output, [PIPELINES, TASKS]),
        }
        for path, view in views.items():
            app.router.add_get(f"{ROOT}api/{path}", partial(self._answer, view), allow_head=False)
        for path, file in page_files().items():
            app.router.add_get(path, partial(_file, file))
        app.add_routes(web.get(path, _redirect) for path in ("/", ROOT.rstrip("/")))
        app.on_shutdown.append(self._close_streams)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._informers.run(), name="dashboard's informers")
            tasks.create_task(self._node_views.run(self._informers), name="dashboard's history")

    async def _close_streams(self, app: web.Application) -> None:
        self._streams.cancel_all()

    async def _authorize(self, view: _View, request: web.Request) -> str:
        """Returns the caller's name."""
        namespace = request.match_info.get("namespace", "")
        for resource in view.lists:
            access = ResourceAttributes("list", resource.plural, namespace=namespace, group=resource.group)
            user = await self._auth.require(request, access)
        return user

    async def _may(self, request: web.Request, access: ResourceAttributes) -> bool:
        try:
            await self._auth.require(request, access)
        except RequestRefused:
            return False
        return True

    async def _answer(self, view: _View, request: web.Request) -> web.StreamResponse:
        try:
            with self._streams.hold(request.task, await self._authorize(view, request), "views are open"):
                return await self._respond(view, request)
        except RequestRefused as refused:
            return error_response(refused)

    async def _respond(self, view: _View, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers=HEADERS | {"Content-Type": "application/x-ndjson"})
        with suppress(ConnectionError, TimeoutError):
            await response.prepare(request)
            try:
                await self._stream(view, request, response)
            except RequestRefused as refused:
                await _send(response, {"refusal": error_reply(refused)})
        return response

    async def _stream(self, view: _View, request: web.Request, response: web.StreamResponse) -> None:
        reads, sent, loaded = ViewReads(self._informers), None, False
        draw, names_checked_at = view.draw, float("-inf")
        while True:
            # Not at each tick, because a negative answer is not cached.
            if view.names_need and time.monotonic() - names_checked_at > _NAMES_CHECK_SECONDS:
                draw = partial(view.draw, names=await self._may(request, view.names_need))
                names_checked_at = time.monotonic()
            message, started = {}, time.monotonic()
            if not (reads.is_current() and loaded) or view.time_dependent:
                reads, loaded = ViewReads(self._informers), False
                with suppress(NotLoaded):
                    snapshot = draw(reads, **request.match_info)
                    reads.require_loaded()
                    message, sent, loaded = snapshot.changes_from(sent), snapshot, True
            rest_seconds = (time.monotonic() - started) * _REST_FACTOR
            for informer in (*reads.informers, self._nodes.informer):
                if informer.problem:
                    cause = printable(informer.problem.message, 300)
                    message["problem"] = f"cloudcore cannot read {informer.resource}: {cause}"
            await _send(response, message)
            if loaded or not self._nodes.informer.loaded.is_set():
                await asyncio.sleep(min(max(_TICK_SECONDS, rest_seconds), _MAX_TICK_SECONDS))
            else:
                await reads.wait_loaded(_TICK_SECONDS)
            await self._authorize(view, request)  # a positive answer is cached for some seconds


async def _send(response: web.StreamResponse, message: Json) -> None:
    async with asyncio.timeout(_WRITE_SECONDS):
        await response.write(msgspec.json.encode(message) + b"\n")


async def _file(file: StaticFile, request: web.Request) -> web.Response:
    return file.response()


async def _redirect(request: web.Request) -> web.Response:
    raise web.HTTPFound(ROOT)
