"""The EdgeApp controller.

Its informers only trigger reconciles. A reconcile reads the app and its children from the API server, because
a lagging cache could restore an old image, or report a rollout as done before it has begun.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from cloudcore.controllers.annotations import with_annotation_warnings
from cloudcore.controllers.apps import children, status
from cloudcore.controllers.apps.apply import apply_child, is_owned
from cloudcore.controllers.apps.children import INGRESSES, SERVICES
from cloudcore.controllers.apps.pulls import ImagePuller
from cloudcore.controllers.apps.spec import APP_LABEL, App, read_app
from cloudcore.controllers.apps.status import PartCondition
from cloudcore.controllers.jobs.budget_waits import budget_wait_changed, describe_waits, may_wait_for_image
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.ha.presence import DevicePresence
from cloudcore.hub.pause import PauseState
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import EventRecorder
from cloudcore.kube.informer import Informer, Name
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import DEPLOYMENTS, EDGE_APPS, PODS, Resource
from cloudcore.kube.status import write_status
from proto.json_struct import Json

_FOREIGN_POLL_SECONDS = 5.0  # our informers do not see an object without our label
_BUDGET_POLL_SECONDS = 15.0  # nor any pod
_BUDGET_BATCH_SECONDS = 1.0


@dataclass
class _AppReconcile:
    """What one reconcile has found so far."""

    app: App
    parts: dict[str, PartCondition] = field(default_factory=dict)
    error: ApiError | None = None

    def fail(self, part: str, error: ApiError) -> None:
        """Records the failure so that the other parts continue, but raises one that is likely to be transient."""
        if error.status in (0, 409, 429) or (error.status == 404 and error.transient):
            raise error
        self.parts[part] = PartCondition(False, "WriteFailed", error.message)
        self.error = error


def _name_of(obj: Json) -> Name:
    return obj["metadata"]["namespace"], obj["metadata"]["name"]


class AppController:
    def __init__(
        self, api: Api, nodes: NodeCache, pause: PauseState, presence: DevicePresence, events: EventRecorder
    ) -> None:
        self._api = api
        self._nodes = nodes
        self._presence = presence
        self._queue: WorkQueue[Name] = WorkQueue(EDGE_APPS.plural, self._reconcile, workers=4)
        parse = with_annotation_warnings(events, EDGE_APPS, _name_of)
        self._apps = Informer(api, EDGE_APPS, parse, self._app_changed)
        self._any_app_seen = asyncio.Event()
        self.pulls = ImagePuller(api, nodes, pause, presence, events, self._queue.add)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._apps.run(), name="EdgeApp informer")
            await self._apps.loaded.wait()
            await self._nodes.informer.loaded.wait()
            tasks.create_task(self.pulls.informer.run(), name="EdgeApp job informer")
            tasks.create_task(self._queue.run(), name="EdgeApp queue")
            await self._any_app_seen.wait()
            for resource in (DEPLOYMENTS, SERVICES, INGRESSES):
                informer = Informer(
                    self._api,
                    resource,
                    _name_of,
                    self._child_changed,
                    on_state=self._apps.replay,  # a child may have come and gone before the first list
                    label_selector=APP_LABEL,
                )
                tasks.create_task(informer.run(), name=f"EdgeApp {resource.kind} informer")

    def on_node(self, old: Node | None, new: Node | None) -> None:
        self.pulls.on_node(old, new)
        if budget_wait_changed(old, new):
            for name in self._apps.objects:
                self._queue.add(name, _BUDGET_BATCH_SECONDS)

    def _app_changed(self, old: Name | None, new: Name | None) -> None:
        self._any_app_seen.set()
        if name := new or old:
            self._queue.add(name)

    def _child_changed(self, old: Name | None, new: Name | None) -> None:
        if (name := new or old) and name in self._apps.objects:
            self._queue.add(name)

    async def _reconcile(self, name: Name) -> None:
        found = await self._api.find(EDGE_APPS.path(*name))
        if found is None or "deletionTimestamp" in found["metadata"]:
            await self.pulls.end(name)  # the garbage collector takes the children
            return
        app = read_app(found)
        current = _AppReconcile(app)
        image = await self._choose_image(current)
        # A pulled image is saved before its rollout starts, so that no later reconcile takes it back.
        pulled = app.spec.prepull and image == app.spec.image
        if pulled and not await self._write_status(current, {"image": image}):
            return
        deployment = None
        if image:
            waits = await self._budget_waits(app)
            deployment = await self._reconcile_child(
                current,
                DEPLOYMENTS,
                lambda live: children.deployment(app, image, live, has_deadline=not waits),
                lambda live: status.rollout_condition(live, waits),
            )
            if self._waiting_nodes(app) and not current.parts[DEPLOYMENTS.kind].met:
                self._queue.add(name, _BUDGET_POLL_SECONDS)
        else:
            current.parts["Deployment"] = PartCondition(
                False, "WaitingForImage", current.parts["Prepull"].message
            )
        await self._reconcile_child(
            current, SERVICES, lambda _: children.service(app), status.service_condition
        )
        if app.spec.mode == "ingress":
            await self._reconcile_child(
                current, INGRESSES, lambda _: children.ingress(app), status.ingress_condition
            )
        else:
            await self._remove_ingress(current)

        await self._write_status(current, status.app_status(app, current.parts, image, deployment))
        if image == app.spec.image:
            await self.pulls.end(name)
        if current.error:
            raise current.error

    def _waiting_nodes(self, app: App) -> dict[str, str]:
        labels = app.spec.node_labels.items()
        return {
            name: node.budget_wait
            for name, node in self._nodes.edges.items()
            if node.budget_wait and labels <= node.labels.items()
        }

    async def _budget_waits(self, app: App) -> str:
        """Describes the nodes that wait for their budgets while a pod of the app waits there for its image."""
        presence, waits = self._presence, {}
        nodes = {  # no budget holds back a kubelet that is known to pull from the registry
            name: cause
            for name, cause in self._waiting_nodes(app).items()
            if presence.pulls_over_link(name) or name not in presence.devices
        }
        if nodes:
            path, selector = PODS.path(app.namespace), f"{APP_LABEL}={app.name}"
            async for pod in self._api.list_all(path, labelSelector=selector):
                node = pod["spec"].get("nodeName")
                if node in nodes and may_wait_for_image(pod.get("status") or {}):
                    waits[node] = nodes[node]
        return describe_waits(waits)

    async def _choose_image(self, current: _AppReconcile) -> str | None:
        """Returns the image that may run now, or None while the app's first image is being pulled."""
        app = current.app
        if not app.spec.prepull:
            return app.spec.image
        # With no replicas, no pod waits for the image and none is disturbed by its rollout.
        if app.spec.replicas and (running := app.status.get("image")) != app.spec.image:
            try:
                pulled = current.parts["Prepull"] = await self.pulls.advance(app)
            except ApiError as error:
                current.fail("Prepull", error)
                return running
            if not pulled.met:
                return running
        current.parts["Prepull"] = PartCondition(True, "Released", f"{app.spec.image} may roll out")
        return app.spec.image

    async def _reconcile_child(
        self,
        current: _AppReconcile,
        resource: Resource,
        build: Callable[[Json | None], Json],
        condition_of: Callable[[Json], PartCondition],
    ) -> Json | None:
        """Returns the child, if the app has one."""
        app, kind = current.app, resource.kind
        path = resource.path(app.namespace, app.name)
        live = None
        try:
            live = await self._api.find(path)
            if live and not is_owned(live, app.uid):
                cause = f"the {kind} {app.name} does not belong to this app: delete it, or rename the app"
                current.parts[kind] = PartCondition(False, "NotOwned", cause)
                self._queue.add((app.namespace, app.name), _FOREIGN_POLL_SECONDS)
                return None
            if live and "deletionTimestamp" in live["metadata"]:
                current.parts[kind] = PartCondition(
                    False, "Terminating", f"the {kind} is being deleted, and will then be created again"
                )
            else:
                live = await apply_child(self._api, path, build(live), live)
                current.parts[kind] = condition_of(live)
        except ApiError as error:
            current.fail(kind, error)
        return live

    async def _remove_ingress(self, current: _AppReconcile) -> None:
        app = current.app
        path = INGRESSES.path(app.namespace, app.name)
        try:
            live = await self._api.find(path)
            if live and is_owned(live, app.uid) and "deletionTimestamp" not in live["metadata"]:
                await self._api.delete(path, version=live["metadata"]["resourceVersion"])
        except ApiError as error:
            # A 403 is ignored if the app never had an Ingress, so that such apps need no Ingress RBAC.
            had_one = any(one["type"] == INGRESSES.kind for one in app.status.get("conditions", ()))
            if not error.gone and (had_one or error.status != 403):
                current.fail(INGRESSES.kind, error)

    async def _write_status(self, current: _AppReconcile, changes: Json) -> bool:
        """Returns False if the app no longer exists."""
        app = current.app
        if all(app.status.get(key) == value for key, value in changes.items()):
            return True
        written = await write_status(
            self._api, EDGE_APPS, app.namespace, app.name, changes, resource_version=app.version, mode="merge"
        )
        if written:
            current.app = app._replace(version=written["metadata"]["resourceVersion"])
        return written is not None
