"""Keeps each policy's assignment equal to what its selectors match.

An object whose labels change is matched against the policies of its kind and namespace (`on_labels`). A Node
whose labels change is matched against each policy's node selector (`on_node`). The whole selection is
recomputed (`reselect`) only when the policy or the state of one of its kinds changes, and at the periodic
resync. An object that a rule with a `nodeField` matches is placed again whenever it changes (`on_item`).
"""

from collections.abc import Iterator, Set

from cloudcore.controllers.annotations import with_annotation_warnings
from cloudcore.controllers.syncpolicy.applied import read_applied
from cloudcore.controllers.syncpolicy.owners import StatusOwners
from cloudcore.controllers.syncpolicy.placement import Placement
from cloudcore.controllers.syncpolicy.placer import Placer
from cloudcore.controllers.syncpolicy.policy import Policy, PolicyManifest, PolicySpec, parse_manifest
from cloudcore.controllers.syncpolicy.retention import PolicyRetention
from cloudcore.controllers.syncpolicy.selection import object_hash
from cloudcore.controllers.syncpolicy.status import PolicyStatusWriter
from cloudcore.controllers.syncpolicy.status_rights import Scope, StatusRights
from cloudcore.desired.kind_source import Labels, is_withheld
from cloudcore.desired.kinds import CrdDeleted, KindRef
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.desired.source_manager import SourceManager
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.kube.api import Api
from cloudcore.kube.events import EventRecorder
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CLUSTER_SYNC_POLICIES, SYNC_POLICIES
from cloudcore.kube.slices import in_slices
from proto.items import Key, split_kind


class PolicyController:
    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        desired: DesiredState,
        sources: SourceManager,
        status: PolicyStatusWriter,
        retention: PolicyRetention,
        owners: StatusOwners,
        rights: StatusRights,
        events: EventRecorder,
        system_namespace: str,
    ) -> None:
        self.informers = [
            Informer(
                api,
                resource,
                with_annotation_warnings(events, resource, parse_manifest),
                self._manifest_changed,
            )
            for resource in (SYNC_POLICIES, CLUSTER_SYNC_POLICIES)
        ]
        self._watches = api.watches
        self._retention = retention
        self._rights = rights
        self._placer = Placer(desired, owners, status)
        self._nodes = nodes
        self._desired = desired
        self._sources = sources
        self._status = status
        self._system_namespace = system_namespace
        self._policies: dict[str, Policy] = {}  # by UID
        self._by_scope: dict[tuple[str, str], set[Policy]] = {}  # by kind and namespace

    def all(self) -> list[Policy]:
        return list(self._policies.values())

    async def resync(self, policy: Policy) -> None:
        """Placing an object decodes its body, so those that are placed already take their turns afterwards."""
        self.reselect(policy, keep_places=True)
        async for key in in_slices(list(policy.placement.selected.keys)):
            if key in policy.placement.selected.keys:  # a policy that was deleted meanwhile has none
                self._update_object(policy, key)

    def reselect(self, policy: Policy, *, keep_nodes: bool = False, keep_places: bool = False) -> None:
        spec = policy.spec
        if spec is None or self._policies.get(policy.manifest.reference.uid) is not policy:
            return
        self._use_kinds(policy, _kind_refs(spec) | policy.kind_refs)
        before, kinds_before = policy.applied, set(policy.rules)
        self._resolve_rules(policy, spec)
        matches = {
            key
            for source in policy.sources.values()
            for key, labels in source.objects(policy.namespace)
            if self._matches_a_version(policy, key, labels)
        }
        policy.withheld = {key for key in matches if is_withheld(key, self._system_namespace)}
        keys, placed = matches - policy.withheld, set[Key]()
        for key in [key for key in keys if key.kind in policy.placed_kinds]:
            if any(fields := [rule.node_field for rule in policy.rules_for(key)]):
                placed.add(key)
                if all(fields):
                    keys.remove(key)
        old = policy.assignment
        if keep_nodes:
            nodes = set(old.nodes)
        else:
            nodes = {name for name, node in self._nodes.edges.items() if spec.nodes.matches(node.labels)}

        changed = policy.rules.keys() != kinds_before
        for key in (old.keys | policy.placement.selected.keys | keys) - placed:
            is_selected = key in keys and not self._is_only_in_a_revision(policy, key)
            hashed = object_hash(self._desired.items[key]) if is_selected else None
            changed |= policy.selection.set_object(key, hashed)
        added, removed = nodes - old.nodes, old.nodes - nodes
        for node in added:
            policy.selection.set_node(node, self._nodes.edges[node].uid)
        for node in removed:
            policy.selection.set_node(node, None)

        unfrozen = (rule for rule in before.frozen if rule not in policy.applied.frozen)
        retained = {key for rule in unfrozen for key in self._retention.keys(policy.namespace, rule)}
        if (deselected := (old.keys | retained) - keys) or changed:
            self._status.selection_changed(policy, deselected)
        self._status.nodes_deselected(policy, removed)
        if old.receipts != spec.receipts:
            policy.assignment = Assignment(old.owner, receipts=spec.receipts)
        to_place = placed - policy.placement.selected.keys if keep_places else placed
        for key in to_place:  # first, so that the body of an object that loses its other rule is kept
            self._desired.add_key(policy.placement.selected, key)
        policy.assignment.selects = policy.matches
        self._desired.assign(policy.assignment, nodes, keys)
        for key in keys & self._desired.staged.keys():
            self._desired.recheck(key)
        for key in policy.placement.selected.keys - placed:
            self._placer.remove(policy, key)
        for key in to_place:
            self._update_object(policy, key)
        if policy.assignment.kinds != policy.rules.keys():
            self._desired.declare_kinds(policy.assignment, policy.rules.keys())
        if policy.assignment is not old:
            self._desired.release(old)
        self._status.nodes_selected(policy, added if keep_nodes else nodes)
        self._retention.update(policy)
        self._use_kinds(policy, _kind_refs(spec) | {rule.kind_ref for rule in policy.applied.rules})

    def on_lookup(self, kind_ref: KindRef) -> None:
        for policy in self._policies.values():
            if kind_ref in policy.kind_refs:
                self.reselect(policy, keep_nodes=True)

    def selects(self, key: Key, labels: Labels) -> bool:
        return any(policy.matches(key, labels) for policy in self._in_scope(key))

    def on_labels(self, key: Key, labels: Labels | None) -> None:
        for policy in self._in_scope(key):
            matches = labels is not None and self._matches_a_version(policy, key, labels)
            if is_withheld(key, self._system_namespace):
                (policy.withheld.add if matches else policy.withheld.discard)(key)
                self._status.policy_changed(policy)
                continue
            if matches and key.kind in policy.placed_kinds:
                matches = not all(rule.node_field for rule in policy.rules_for(key))
            if matches and key not in policy.assignment.keys:
                self._desired.add_key(policy.assignment, key)
                self._status.selection_changed(policy)
            elif not matches and key in policy.assignment.keys:
                self._desired.remove_key(policy.assignment, key)
                self._status.selection_changed(policy, [key])

    def on_item(self, key: Key) -> None:
        """The source calls `on_labels` first, so the assignments of the rules with no `nodeField` are up to date."""
        for policy in self._in_scope(key):
            self._update_object(policy, key)

    def retains(self, node: str, key: Key, _uid: str) -> bool:
        """An object stays where it is until its `nodeField` has been read."""
        return any(
            key in one.placement.unread and node in one.assignment.nodes for one in self._in_scope(key)
        )

    def _matches_a_version(self, policy: Policy, key: Key, labels: Labels) -> bool:
        """Under a rollout an edit of the labels is staged too. Each node's own version then has to match."""
        if policy.matches(key, labels):
            return True
        staged = self._desired.staged.get(key)
        return staged is not None and any(policy.matches(key, one.labels) for one in staged.known_versions())

    def _is_only_in_a_revision(self, policy: Policy, key: Key) -> bool:
        """The digests leave such an object out, because a reader compares them with the cluster."""
        staged = self._desired.staged.get(key)
        return staged is not None and (staged.is_deleted or not policy.rules_for(key))

    def _update_object(self, policy: Policy, key: Key) -> None:
        """Places the object, and updates the digests."""
        exists = key in self._desired.items
        rules = policy.rules_for(key) if exists and key.kind in policy.placed_kinds else []
        if placing := [rule for rule in rules if rule.node_field]:
            self._placer.place(policy, key, policy.sources[key.kind].resource, placing)
        else:
            self._placer.remove(policy, key)
        is_assigned = exists and (placing or key in policy.assignment.keys)
        is_selected = is_assigned and not self._is_only_in_a_revision(policy, key)
        hashed = object_hash(self._desired.items[key], rules) if is_selected else None
        if policy.selection.set_object(key, hashed):
            self._status.selection_changed(policy)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        before, labels = (node.labels if node and node.fingerprint else None for node in (old, new))
        node = new or old
        if node is None or labels == before:
            return
        for policy in self._policies.values():
            matches = labels is not None and policy.spec is not None and policy.spec.nodes.matches(labels)
            if matches and node.name not in policy.assignment.nodes:
                self._desired.add_node(policy.assignment, node.name)
                policy.selection.set_node(node.name, node.uid)
                self._status.nodes_selected(policy, [node.name])
                self._placer.on_node_selection(policy, node.name)
            elif not matches and node.name in policy.assignment.nodes:
                self._desired.remove_node(policy.assignment, node.name)
                policy.selection.set_node(node.name, None)
                self._status.nodes_deselected(policy, [node.name])
                self._placer.on_node_selection(policy, node.name)
            if policy.applied.frozen:
                self._desired.recheck_retained(node=node.name)

    def _in_scope(self, key: Key) -> Iterator[Policy]:
        """The policies that have a rule for the object's kind, in its namespace or in all."""
        for namespace in {key.namespace, ""}:
            yield from self._by_scope.get((key.kind, namespace), ())

    def _use_kinds(self, policy: Policy, kind_refs: Set[KindRef]) -> None:
        before, policy.kind_refs = policy.kind_refs, frozenset(kind_refs)
        for kind_ref in kind_refs - before:
            self._sources.use(kind_ref)
        for kind_ref in before - kind_refs:
            self._sources.stop_using(kind_ref)

    def _resolve_rules(self, policy: Policy, spec: PolicySpec) -> None:
        self._unindex(policy)
        policy.rules, policy.sources, policy.placed_kinds, policy.problems = {}, {}, set(), []
        resolved, unresolved = [], set()
        written: list[Scope] = []
        for rule in spec.rules:
            source, problem, has_custom_status, fields = self._sources.lookup(rule.kind_ref)
            if source and (
                refusal := rule.refusal(policy.namespace, source.resource, self._system_namespace)
                or rule.unknown_field(source.resource, fields)
            ):
                source, problem = None, refusal
            problem = problem or rule.not_watched(policy.namespace, self._watches)
            invalid = rule.status_refusal(source.resource, has_custom_status) if source else None
            policy.problems += [one for one in (problem, invalid) if one and one not in policy.problems]
            if source:
                if invalid:
                    rule = rule._replace(status_seconds=0)
                if rule.status_seconds:
                    written += [
                        (source.resource, one) for one in sorted(rule.namespaces or [policy.namespace])
                    ]
                if rule.node_field:
                    policy.placed_kinds.add(source.kind)
                policy.sources[source.kind] = source
                policy.rules.setdefault(source.kind, []).append(rule)
                self._by_scope.setdefault((source.kind, policy.namespace), set()).add(policy)
                resolved.append(rule._replace(kind_ref=KindRef(*split_kind(source.kind))))
            else:
                unresolved.add(rule)
        deleted = {
            one for one in policy.kind_refs if isinstance(self._sources.lookup(one).problem, CrdDeleted)
        }
        policy.applied = policy.applied.after(resolved, unresolved, deleted)
        self._rights.require(policy, written)

    def _unindex(self, policy: Policy) -> None:
        for kind in policy.rules:
            self._by_scope[kind, policy.namespace].remove(policy)
            if not self._by_scope[kind, policy.namespace]:
                del self._by_scope[kind, policy.namespace]

    def _manifest_changed(self, old: PolicyManifest | None, new: PolicyManifest | None) -> None:
        if old and not (new and new.reference == old.reference):
            self._remove(self._policies.pop(old.reference.uid))
        if new:
            self._apply(new)

    def _apply(self, manifest: PolicyManifest) -> None:
        policy = self._policies.get(manifest.reference.uid) or self._add(manifest)
        policy.manifest = manifest
        self._status.policy_changed(policy)
        # A mistyped selector must not delete objects from the nodes, so the last valid spec stays in force.
        if isinstance(manifest.spec, PolicySpec) and manifest.spec != policy.spec:
            policy.spec = manifest.spec
            self.reselect(policy)

    def _add(self, manifest: PolicyManifest) -> Policy:
        resource, namespace, name, uid = manifest.reference
        owner = f"{resource.kind} {namespace}/{name}" if namespace else f"{resource.kind} {name}"
        valid = manifest.spec if isinstance(manifest.spec, PolicySpec) else None
        stored = read_applied(manifest.status, manifest.generation, valid.rules if valid else ())
        applied = self._retention.predecessor(manifest.reference) if stored is None else stored
        policy = self._policies[uid] = Policy(manifest, Assignment(owner), Placement(owner), applied=applied)
        self._use_kinds(policy, {rule.kind_ref for rule in applied.rules})
        if valid is None:
            policy.applied = applied.all_frozen()
            self._retention.update(policy)
        return policy

    def _remove(self, policy: Policy) -> None:
        self._unindex(policy)
        self._retention.begin_grace_period(policy)
        for key in list(policy.placement.selected.keys):
            self._placer.remove(policy, key)
        self._status.policy_deleted(policy)
        self._rights.require(policy, ())
        self._desired.release(policy.assignment)
        self._use_kinds(policy, set())


def _kind_refs(spec: PolicySpec) -> set[KindRef]:
    return {rule.kind_ref for rule in spec.rules}
