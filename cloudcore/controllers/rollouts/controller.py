"""The leader's controller of EdgeRollouts: runs each one, and releases the objects of one that is deleted."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress

from cloudcore.controllers.jobs.budget_waits import budget_wait_changed
from cloudcore.controllers.jobs.controller import WorkController
from cloudcore.controllers.jobs.runner import BATCH_SECONDS
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.pods import PodIndex
from cloudcore.controllers.rollouts.runner import RolloutRunner
from cloudcore.controllers.rollouts.state import RolloutState
from cloudcore.desired.nodes import Node
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import ObjectReference
from cloudcore.kube.informer import Name
from cloudcore.kube.resources import EDGE_ROLLOUTS
from proto.json_struct import Json
from proto.messages import Report
from proto.work.prepull import PULL_KIND

_BATCH_SECONDS_PER_NODE = 0.0001  # a reconcile looks at every node


class RolloutController(WorkController[None]):
    """Its own informer only warns of annotations. It reads the rollouts from `Staging`, as their delivery does."""

    def __init__(self, context: RolloutContext) -> None:
        super().__init__(
            context.api,
            EDGE_ROLLOUTS,
            frozenset({PULL_KIND}),
            context.nodes,
            context.planned_work,
            context.events,
        )
        # Before it is set, a node that holds an object could seem not to, and be left out of its wave.
        self.assignments_loaded = asyncio.Event()
        self.pods = PodIndex(context.sources, context.nodes, context.system_namespace, self._on_pods)
        self._context = context
        self._runners: dict[Name, RolloutRunner] = {}
        # Of the rollouts that this leader has run since the last pause. Any other with a new UID may be restored.
        self._uids: dict[Name, str] = {}
        self._is_leading = False

    def on_rollout(self, name: Name) -> None:
        if self._is_leading:
            count = runner.node_count if (runner := self._runners.get(name)) else 0
            self._queue.add("/".join(name), BATCH_SECONDS + count * _BATCH_SECONDS_PER_NODE)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if not (old and new and _relevant(old) == _relevant(new)):
            if new and (old is None or _relevant(old)[1:] != _relevant(new)[1:]):
                self.pods.on_node(new.name)
            self._enqueue_all()
        elif budget_wait_changed(old, new):
            self._enqueue_all()

    def on_device(self, node: str) -> None:
        self._enqueue_all()

    def on_pause(self) -> None:
        self._uids.clear()
        self._enqueue_all()

    def on_kinds(self, _nodes: Iterable[str]) -> None:
        self._enqueue_all()

    def _enqueue_all(self) -> None:
        for name in self._runners:
            self.on_rollout(name)

    def _on_pods(self, namespace: str) -> None:
        for rollout in self._context.staging.within(namespace):
            self.on_rollout(rollout.name)

    def _parse(self, obj: Json) -> None:
        return None

    def _on_object(self, old: None, new: None) -> None:
        pass

    def _on_informer_state(self) -> None:
        """An account from before rollouts must not freeze the pulls of jobs. A pull that is withdrawn does no harm."""
        if (problem := self._informer.problem) and problem.status in (403, 404):
            self._unfreeze()

    async def _restore(self) -> None:
        await self.assignments_loaded.wait()
        self._is_leading = True
        for rollout in list(self._context.staging.all()):
            with suppress(ApiError):  # its reconcile assigns them
                await self._runner(rollout.name).pulls.assign(rollout.state)
        for name in {*self._runners, *self._context.staging.cache.rollouts()}:
            self.on_rollout(name)

    def _apply_report(self, node: str, report: Report) -> None:
        for name, runner in self._runners.items():
            if runner.pulls.on_report(node, report):
                self.on_rollout(name)

    def _runner(self, name: Name) -> RolloutRunner:
        if name not in self._runners:
            self._runners[name] = RolloutRunner(self._context, name, self.pods)
            self.pods.follow({namespace for namespace, _ in self._runners})
        return self._runners[name]

    async def _reconcile(self, key: str) -> None:
        namespace, _, short_name = key.partition("/")
        name, staging = (namespace, short_name), self._context.staging
        if not self._context.api.watches(namespace):
            return
        manifest, rollout = staging.manifests.objects.get(name), staging.find(name)
        if manifest is None or rollout is None or self._uids.get(name) not in (None, manifest.reference.uid):
            await self._release(name)
            return
        if not self._context.pause.active:
            self._uids[name] = manifest.reference.uid
        if (due_at := await self._runner(name).reconcile(manifest, rollout)) < math.inf:
            self._queue.add(key, max(due_at - time.monotonic(), BATCH_SECONDS))

    async def _release(self, name: Name) -> None:
        """Only the API server can say that the rollout is gone. During a pause it may not be restored yet."""
        context, runner = self._context, self._runner(name)
        if context.pause.active:
            return
        found, stored = await context.api.find(EDGE_ROLLOUTS.path(*name)), await runner.store.load()
        state = stored.state if stored else None
        if found and self._uids.get(name) in (None, found["metadata"]["uid"]):
            return  # a cache lags
        if stored:
            await runner.store.delete_state(stored.version)
            if state:
                reference = ObjectReference(EDGE_ROLLOUTS, *name, state.uid)
                context.events.record(reference, "Released", _release_message(state), warning=False)
        await runner.store.delete_unused(context.staging.cache.secrets_of(name), None)
        await runner.pulls.assign(None)
        del self._runners[name]
        self._uids.pop(name, None)
        if found:
            self.on_rollout(name)
        self.pods.follow({namespace for namespace, _ in self._runners})


def _relevant(node: Node) -> tuple[object, ...]:
    return node.labels, node.fingerprint, node.has_kubelet, node.dedicated


def _release_message(state: RolloutState) -> str:
    message = "the rollout was deleted, so the latest version of its objects is released to all nodes"
    if state.revision != state.stable:
        message += f", although revision {state.revision} was not complete"
    return message + (
        "; a DaemonSet's pods change only when they are deleted" if state.current.pod_hashes else ""
    )
