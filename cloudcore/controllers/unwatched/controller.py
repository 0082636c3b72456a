"""Watches the policies, pins, apps, rollouts and edge pods outside the watched namespaces, to say they are not served.

It runs on the leader, and is best effort: an account that may not watch a kind across the cluster, or may not write
there, loses only these messages. It reads no other kind, and keeps only a reference to each object.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cloudcore.controllers.objectsync.resource import RECEIPT_LABEL
from cloudcore.controllers.unwatched.status import status_patch
from cloudcore.desired.nodes import NodeCache
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.informer import Informer, Name
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import (
    EDGE_APPS,
    EDGE_ROLLOUTS,
    NAMESPACES,
    OBJECT_SYNCS,
    PODS,
    SYNC_POLICIES,
    Resource,
)
from cloudcore.kube.status import write_status
from cloudcore.kube.watch_namespaces import NOT_WATCHED, not_watched_message
from kubetether.backoff import Backoff
from kubetether.logs import WarnOnce
from proto.json_struct import Json

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60
_REVIEW_SECONDS = 600
_WRITES_PER_SECOND = 10
_UNFINISHED_PODS = ("spec.nodeName!=", "status.phase!=Succeeded", "status.phase!=Failed")


class _Unwatched(NamedTuple):
    reference: ObjectReference
    node: str = ""  # a pod's
    version: str = ""
    status_patch: Json | None = None


class UnwatchedController:
    def __init__(self, api: Api, nodes: NodeCache, events: EventRecorder) -> None:
        self._api = api
        self._nodes = nodes
        self._events = events
        self._queue: WorkQueue[tuple[Resource, Name]] = WorkQueue(
            "unwatched objects", self._write_status, per_second=_WRITES_PER_SECOND
        )
        outside = [f"metadata.namespace!={name}" for name in sorted(api.watch_namespaces)]
        self._informers = {
            resource: Informer(
                api.watching(frozenset()),
                resource,
                partial(_parse, resource),
                self._changed,
                label_selector=f"!{RECEIPT_LABEL}" if resource == OBJECT_SYNCS else "",
                field_selector=",".join([*outside, *(_UNFINISHED_PODS if resource == PODS else ())]),
                keep=self._may_be_on_edge if resource == PODS else None,
            )
            for resource in (SYNC_POLICIES, OBJECT_SYNCS, EDGE_APPS, EDGE_ROLLOUTS, PODS)
        }

    async def run(self) -> None:
        """Call it once the Nodes are loaded. Returns at once if every namespace is watched."""
        if not self._api.watch_namespaces:
            return
        warnings = WarnOnce(log)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(), name=self._queue.name)
            for resource, informer in self._informers.items():
                tasks.create_task(self._follow(informer), name=f"unwatched {resource}")
            while True:
                await self._warn_of_unusable_namespaces(warnings)
                await asyncio.sleep(_RESYNC_SECONDS)
                for informer in self._informers.values():
                    informer.replay()  # renews the Events, and finds pods whose Node has joined since

    async def _follow(self, informer: Informer[_Unwatched]) -> None:
        backoff = Backoff(1, _REVIEW_SECONDS)
        while True:
            try:
                if await self._may_follow(informer.resource):
                    break
                log.debug("%s outside the watched namespaces may not be read", informer.resource)
                await asyncio.sleep(_REVIEW_SECONDS)
            except ApiError:
                await asyncio.sleep(backoff.next())
        await informer.run()

    async def _may_follow(self, resource: Resource) -> bool:
        return await self._may("list", resource) and await self._may("watch", resource)

    async def _may(self, verb: str, resource: Resource, namespace: str = "") -> bool:
        attributes = {
            "verb": verb,
            "group": resource.group,
            "resource": resource.plural,
            "namespace": namespace,
        }
        return await self._api.may(attributes)

    def _may_be_on_edge(self, pod: Json) -> bool:
        """No field selector can tell an edge Node. One that is not in the cache may have just joined."""
        node = pod["spec"]["nodeName"]
        return node in self._nodes.edges or not self._nodes.exists(node)

    def _changed(self, _: _Unwatched | None, new: _Unwatched | None) -> None:
        if new is None:
            return
        resource, namespace, name, _uid = new.reference
        if resource == OBJECT_SYNCS or new.node in self._nodes.edges:
            self._events.record(new.reference, NOT_WATCHED, not_watched_message([namespace]))
        if new.status_patch:
            self._queue.add((resource, (namespace, name)))

    async def _write_status(self, key: tuple[Resource, Name]) -> None:
        resource, name = key
        obj = self._informers[resource].objects.get(name)
        if obj is None or not obj.status_patch:
            return
        try:
            await write_status(
                self._api, resource, *name, obj.status_patch, resource_version=obj.version, mode="merge"
            )
        except ApiError as error:
            if error.status != 403:
                raise

    async def _warn_of_unusable_namespaces(self, warnings: WarnOnce) -> None:
        """A right to list across the cluster also covers a mistyped name, so nothing else would show one."""
        denied, missing, checked = [], [], 0
        for name in sorted(self._api.watch_namespaces):
            with suppress(ApiError):
                # Every account needs this right for receipts, and the chart grants it namespace by namespace.
                if not await self._may("create", OBJECT_SYNCS, name):
                    denied.append(name)
                elif not await self._api.find(NAMESPACES.path(name=name)):
                    missing.append(name)
                checked += 1
        if denied:
            warnings.report(
                f"this account may not create ObjectSyncs in the watched namespace {' or '.join(denied)}: "
                "correct the name, or grant the rights as the chart's watchNamespaces does"
            )
        if missing:
            warnings.report(f"--watch-namespace names what is not a namespace yet: {', '.join(missing)}")
        if not (denied or missing) and checked == len(self._api.watch_namespaces):
            warnings.clear("every watched namespace exists, and this account has rights in it")


def _parse(resource: Resource, obj: Json) -> _Unwatched:
    metadata = obj["metadata"]
    reference = ObjectReference(resource, metadata["namespace"], metadata["name"], metadata["uid"])
    if resource == PODS:
        return _Unwatched(reference, obj["spec"]["nodeName"])
    return _Unwatched(reference, "", metadata["resourceVersion"], status_patch(resource, obj))
