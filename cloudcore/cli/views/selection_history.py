"""Watches what one generation of a policy selects, to decide whether the policy's status is recent enough.

The status has digests of the nodes and object versions that it was computed from. It counts only if each digest
was also seen here, which proves that it is no older than the wait. So an object that changes all the time does
not block the wait: the status must only catch up with the moment at which the wait began.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cloudcore.controllers.sync_conditions import NODES_LAGGING, OBJECT_REFUSED, ROLLOUT_FAILED
from cloudcore.controllers.syncpolicy.rules import INVALID_DEVICE_STATUS, ResourceRule
from cloudcore.controllers.syncpolicy.selection import (
    NODES_PART,
    VALUES_PART,
    SelectionDigests,
    object_hash,
    values_digest,
)
from cloudcore.desired.kind_source import is_withheld
from cloudcore.desired.nodes import parse_node, synced_item
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import find_condition
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import NODES, Resource
from cloudcore.summaries.job_status import NodeFailure
from cloudcore.summaries.rollout import find_hold
from cloudcore.summaries.wait_status import NOT_OBSERVED, WaitState, WaitStatus, plural
from cloudcore.templates.template import Template, is_template
from cloudcore.templates.values import Lookup, NodeValues
from proto.items import Key
from proto.json_struct import Json
from proto.selectors import Selector

_MAX_DIGESTS_KEPT = 50_000  # of each kind
_MAX_NODES_NAMED = 5


class _Object(NamedTuple):
    key: Key
    hashed: int | None  # None if it is not selected
    lookups: tuple[Lookup, ...]  # of a selected template


class _Node(NamedTuple):
    name: str
    uid: str | None  # None if it is not selected
    values: NodeValues


def _with_counts(state: WaitState, message: str, done: int, total: int) -> WaitStatus:
    counts = f"{done} of {plural(total, 'node')} in sync" if total else ""
    return WaitStatus(state, message, done, total, "nodes", counts_text=counts)


class SelectionHistory:
    def __init__(
        self,
        api: Api,
        namespace: str,
        nodes: Selector,
        rules: dict[Resource, list[ResourceRule]],
        system_namespace: str,
        on_change: Callable[[], None],
    ) -> None:
        self._nodes = nodes
        self._rules = {resource.item_kind: its_rules for resource, its_rules in rules.items()}
        self._system_namespace = system_namespace
        self._on_change = on_change
        self._selection = SelectionDigests()
        self.informers: dict[str, Informer[Any]] = {
            resource.item_kind: Informer(
                api, resource, self._parse, self._changed, on_state=on_change, namespace=namespace
            )
            for resource in rules
        }
        self.informers[NODES_PART] = Informer(
            api, NODES, self._parse_node, self._node_changed, on_state=on_change
        )
        self._seen: dict[str, dict[str, None]] = {part: {} for part in self.informers}  # oldest first
        self._lookups: dict[Key, tuple[Lookup, ...]] = {}
        self._seen_values: set[str] = set()
        # The digest of the selected nodes, and those of them that have lagged in every status that counted.
        self._lagging: tuple[str, set[str]] | None = None

    def progress(self, status: Json) -> WaitStatus:
        """`status` is about this generation of the policy, or is empty."""
        for part in self.informers:
            self._remember(part)
        self._remember_values()
        synced, digests = find_condition(status, "Synced"), status.get("digests") or {}
        reason, message = synced.get("reason"), synced.get("message", "")
        counted = synced.get("status") == "True" or reason in (NODES_LAGGING, OBJECT_REFUSED, ROLLOUT_FAILED)
        if reason == INVALID_DEVICE_STATUS:
            failure = NodeFailure(INVALID_DEVICE_STATUS, message)
            return WaitStatus(WaitState.FAILED, "the policy must be corrected", failures=(failure,))
        if synced and not counted:
            return WaitStatus(WaitState.WAITING, message)
        if not all(digests.get(part) in seen for part, seen in self._seen.items()):
            return NOT_OBSERVED
        if VALUES_PART in digests and digests[VALUES_PART] not in self._seen_values:
            return NOT_OBSERVED
        total, done, lagging = status["nodes"], status["nodesInSync"], set(status["laggingNodes"])
        if reason == OBJECT_REFUSED:
            failed = _with_counts(WaitState.FAILED, reason, done, total)
            return failed._replace(
                failures=(NodeFailure(reason, message),), message_text="an object was refused"
            )
        if len(lagging) == total - done:  # otherwise the list of names is truncated
            if self._lagging and self._lagging[0] == digests[NODES_PART]:
                lagging &= self._lagging[1]
            self._lagging = digests[NODES_PART], lagging
            done = total - len(lagging)
        if done == total == 0:
            return _with_counts(WaitState.DONE, "the policy selects no edge node", done, total)
        if done == total:
            synced_all = _with_counts(WaitState.DONE, f"objects in step: {status['objects']}", done, total)
            return synced_all._replace(message_text=f"{plural(status['objects'], 'object')} selected")
        names = sorted(lagging)[:_MAX_NODES_NAMED]
        more = ", ..." if total - done > len(names) else ""
        hint = f" (`cloudcore describe {names[0]}` says why)" if names else ""
        if hold := find_hold(message):
            hint = f"; {hold[0]}"
        return _with_counts(WaitState.WAITING, f"waiting for {', '.join(names)}{more}{hint}", done, total)

    def _parse(self, obj: Json) -> _Object:
        item = synced_item(obj)
        key, labels = item.key, obj["metadata"].get("labels") or {}
        rules = [rule for rule in self._rules[key.kind] if rule.matches(key, labels)]
        selected = rules and not is_withheld(key, self._system_namespace)
        lookups = Template(item).lookups if selected and is_template(item) else ()
        return _Object(key, object_hash(item, rules) if selected else None, lookups)

    def _parse_node(self, obj: Json) -> _Node:
        node = parse_node(obj)
        selected = node.fingerprint and self._nodes.matches(node.labels)
        return _Node(node.name, node.uid if selected else None, node.values)

    def _changed(self, old: _Object | None, new: _Object | None) -> None:
        if obj := new or old:
            self._remember(obj.key.kind)
            self._lookups.pop(obj.key, None)
            if new and new.lookups:
                self._lookups[obj.key] = new.lookups
            if self._selection.set_object(obj.key, new.hashed if new else None):
                self._on_change()

    def _node_changed(self, old: _Node | None, new: _Node | None) -> None:
        if old != new and (node := new or old):
            self._remember(NODES_PART)
            self._selection.set_node(node.name, new.uid if new else None)
            self._on_change()

    def _remember(self, part: str) -> None:
        """Skips a half-applied relist, whose digest may equal that of an older selection."""
        informer, seen = self.informers[part], self._seen[part]
        if informer.loaded.is_set() and not informer.relisting:
            seen[self._selection.digest(part)] = None
            if len(seen) > _MAX_DIGESTS_KEPT:
                self._seen[part] = dict.fromkeys(list(seen)[_MAX_DIGESTS_KEPT // 2 :])

    def _remember_values(self) -> None:
        nodes = self.informers[NODES_PART]
        if self._lookups and not nodes.relisting:
            selected = (node.values for node in nodes.objects.values() if node.uid)
            self._seen_values.add(values_digest(set[Lookup]().union(*self._lookups.values()), selected))
