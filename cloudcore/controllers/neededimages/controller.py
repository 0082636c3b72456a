"""Gives each node that asks its list of needed images, as its variant of one work item.

Nodes with the same list share an assignment. A list changes only while its node is connected, so that no offline
node has the item pending.
"""

import asyncio
from collections.abc import Iterable
from typing import Any

from cloudcore.controllers.neededimages import needs
from cloudcore.controllers.neededimages.needs import EVERY_NODE, Need
from cloudcore.controllers.rollouts.store import RolloutCache
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.pause import PauseState
from cloudcore.kube.api import Api
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import EDGE_APPS, PRE_PULL_JOBS
from cloudcore.kube.slices import in_slices
from proto.capabilities import Capability
from proto.items import Item
from proto.work.image_names import ImageReference
from proto.work.items import make_work, work_info
from proto.work.needed_images import NEEDED_IMAGES, NeededImages

_BATCH_SECONDS = 0.5
_UNKNOWN = NeededImages()


def _item(needed: NeededImages) -> Item:
    return make_work(NEEDED_IMAGES.kind, NEEDED_IMAGES.name, needed)


class NeededImagesController:
    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        devices: DeviceRegistry,
        pause: PauseState,
        desired: DesiredState,
        rollouts: RolloutCache,
        sandbox_images: Iterable[ImageReference],
    ) -> None:
        self._informers = [
            Informer(api, resource, parse, self._on_need, on_state=self.on_change)
            for resource, parse in ((PRE_PULL_JOBS, needs.job_need), (EDGE_APPS, needs.app_need))
        ]
        self._caches: list[Informer[Any]] = [*self._informers, rollouts.informer, nodes.informer]
        self._nodes = nodes
        self._devices = devices
        self._pause = pause
        self._desired = desired
        self._rollouts = rollouts
        self._sandbox = Need(frozenset(map(str, sandbox_images)), EVERY_NODE)
        self._needs: frozenset[Need] | None = None  # None while some are not known
        self._is_stale = True
        self._due = asyncio.Event()
        self._by_snapshot: dict[str, list[Need]] = {}
        self._lists: dict[str, NeededImages] = {}  # of each node that has asked
        self._assignments: dict[NeededImages, tuple[NeededImages, Assignment]] = {}
        desired.register_kind(work_info(NEEDED_IMAGES.kind))
        desired.put(_item(_UNKNOWN))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run(), name=f"needed images' {informer.resource.kind} informer")
            delivered = None
            while await self._due.wait():
                await asyncio.sleep(_BATCH_SECONDS)
                self._due.clear()
                if self._lists and (current := self._current_needs()) is not delivered:
                    delivered = current
                    async for node in in_slices(list(self._lists)):
                        self._update(node)

    async def answer(self, node: str, _body: bytes) -> bytes:
        """The digest is empty unless the caches are current."""
        if node not in self._nodes.edges or node not in self._devices.by_name:
            return b""
        needed = self._assign(node)
        return b"" if any(cache.problem for cache in self._caches) else needed.digest

    def on_change(self, *_: object) -> None:
        """Of a rollout's stored state, or of the pause."""
        self._is_stale = True
        self._due.set()

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old and not (new and new.fingerprint):
            self.forget(old.name)
        elif old and new and old.labels != new.labels:
            self._update(new.name)

    def on_device(self, node: str) -> None:
        """A node may come back with an earlier release."""
        if not self._devices.has_capability(Capability.NEEDED_IMAGES, node):
            self.forget(node)

    def forget(self, node: str) -> None:
        if (needed := self._lists.pop(node, None)) is not None:
            _, assignment = self._assignments[needed]
            self._desired.remove_node(assignment, node)
            if not assignment.nodes:
                del self._assignments[needed]
                self._desired.release(assignment)

    def _on_need(self, old: Need | None, new: Need | None) -> None:
        if old != new:
            self.on_change()

    def _update(self, node: str) -> None:
        if node in self._lists and node in self._nodes.edges and self._devices.is_connected(node):
            self._assign(node)

    def _assign(self, node: str) -> NeededImages:
        known, labels = self._current_needs(), self._nodes.edges[node].labels
        needed = _UNKNOWN if known is None else NeededImages(needs.images_on(node, labels, known))
        if self._lists.get(node) != needed:
            self.forget(node)
            if needed not in self._assignments:
                assignment = Assignment("its pins and bases")
                self._assignments[needed] = needed, assignment
                self._desired.add_key(assignment, NEEDED_IMAGES)
                self._desired.set_variant(assignment, NEEDED_IMAGES, _item(needed))
            self._lists[node], assignment = self._assignments[needed]  # its nodes share one copy of the list
            self._desired.add_node(assignment, node)
        return needed

    def _current_needs(self) -> frozenset[Need] | None:
        """The same object for as long as they stay the same."""
        if self._is_stale:
            self._is_stale = False
            if (found := self._read_needs()) != self._needs:
                self._needs = found
        return self._needs

    def _read_needs(self) -> frozenset[Need] | None:
        """During a pause, the cluster may be only partly restored."""
        if self._pause.active or not all(cache.loaded.is_set() for cache in self._caches):
            return None
        found = {self._sandbox, *(need for one in self._informers for need in one.objects.values())}
        by_snapshot = {}
        for name in self._rollouts.rollouts():
            if (stored := self._rollouts.state(name)) is None:
                continue  # its first revision is being saved, or its last is being deleted
            if stored.state is None:
                return None
            for revision in needs.kept_revisions(stored.state):
                if (some := self._by_snapshot.get(revision.snapshot)) is None and revision.pod_hashes:
                    if (snapshot := self._rollouts.snapshot(name, revision.snapshot)) is None:
                        return None
                    some = needs.revision_needs(snapshot)
                by_snapshot[revision.snapshot] = some or []
        self._by_snapshot = by_snapshot
        return frozenset(found.union(*by_snapshot.values()))
