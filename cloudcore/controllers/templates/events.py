"""Records an Event on a template that cannot be filled in for some nodes, and on a misplaced annotation.

Each replica reports the nodes that it serves. One Event names a cause, the first few of its nodes, and how many
there are. Nodes that are newly held come first, and their Events are rationed for each template.
"""

import heapq
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from cloudcore.controllers.templates.mistakes import template_mistake
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import CONFIG_MAPS, SECRETS, Resource
from cloudcore.kube.slices import in_slices
from cloudcore.templates.template import FillProblem
from kubetether.rates import TokenBucket
from proto.items import Key, split_kind

_DELAY_SECONDS = 1
_RENEW_SECONDS = 610  # just after the recorder would repeat an Event
_BURST = 10  # reports of one template, and then one a minute
_GAP_SECONDS = 60
_MAX_CAUSES = 5
_MAX_NAMED = 5
_MAX_NAME_CHARS = 100
_CHECKED_KINDS = (CONFIG_MAPS.item_kind, SECRETS.item_kind)


@dataclass(slots=True)
class _Report:
    held: dict[FillProblem, set[str]] = field(default_factory=dict)
    renew_at: float = 0.0
    ration: TokenBucket = field(default_factory=lambda: TokenBucket(1 / _GAP_SECONDS, _BURST))


class TemplateEvents:
    def __init__(
        self, desired: DesiredState, nodes: NodeCache, served: ServedShards, events: EventRecorder
    ) -> None:
        self._desired = desired
        self._nodes = nodes
        self._served = served
        self._events = events
        self._reports: dict[Key, _Report] = {}
        self._queue = WorkQueue("template events", self._check)

    async def run(self) -> None:
        await self._queue.run()

    def on_keys(self, _nodes: Collection[str], keys: Collection[Key]) -> None:
        if templates := self._desired.templates.by_key:
            fewer, more = (keys, templates) if len(keys) < len(templates) else (templates, keys)
            for key in filter(more.__contains__, fewer):
                self._queue.add(key, _DELAY_SECONDS)

    def on_item(self, key: Key) -> None:
        """A mistake is looked for only in an object that is sent, and of the kinds that hold settings."""
        item = self._desired.items.get(key) if key.kind in _CHECKED_KINDS else None
        if item and self._desired.is_assigned(key) and (mistake := template_mistake(item)):
            self._record(key, "AnnotationIgnored", mistake)

    def on_shards(self) -> None:
        self.on_keys((), self._desired.templates.by_key)

    async def _check(self, key: Key) -> None:
        if key not in self._desired.templates.by_key:
            self._reports.pop(key, None)
            return
        held = await self._held_nodes(key)
        report, now = self._reports.setdefault(key, _Report()), time.monotonic()
        new = {problem: nodes - report.held.get(problem, set()) for problem, nodes in held.items()}
        if due := [problem for problem in held if new[problem] or now >= report.renew_at]:
            if not report.ration.take(now):
                self._queue.add(key, _GAP_SECONDS)
                return
            for problem in heapq.nsmallest(_MAX_CAUSES, due, key=lambda one: (-len(new[one]), one)):
                self._record(key, problem.reason, _message(problem, held[problem], new[problem]))
            if now >= report.renew_at:
                report.renew_at = now + _RENEW_SECONDS
        report.held = held
        self._queue.add(key, report.renew_at - now if held else _RENEW_SECONDS)

    async def _held_nodes(self, key: Key) -> dict[FillProblem, set[str]]:
        held: dict[FillProblem, set[str]] = {}
        nodes = set[str]().union(*(one.nodes for one in self._desired.assignments_with(key)))
        async for node in in_slices(nodes):
            is_served = node in self._nodes.edges and self._served.serves(node)
            if is_served and (problem := self._desired.fill_problem(node, key)):
                held.setdefault(problem, set()).add(node)
        return held

    def _record(self, key: Key, reason: str, message: str) -> None:
        if item := self._desired.items.get(key):
            resource = Resource(*split_kind(key.kind), self._desired.kinds[key.kind].plural, namespaced=True)
            involved = ObjectReference(resource, key.namespace, key.name, item.object_version.uid)
            self._events.record(involved, reason, message)


def _message(problem: FillProblem, nodes: set[str], new: set[str]) -> str:
    first = heapq.nsmallest(_MAX_NAMED, nodes, key=lambda node: (node not in new, node))
    # An Event's message is bounded, and the cause must not be cut off.
    named = first if max(map(len, first)) <= _MAX_NAME_CHARS else first[:1]
    more = f" and {len(nodes) - len(named):,} more" if len(nodes) > len(named) else ""
    return f"not sent to {', '.join(named)}{more}: {problem.message}. A node keeps its last good version"
