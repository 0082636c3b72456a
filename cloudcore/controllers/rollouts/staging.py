"""Keeps `DesiredState.staged` equal to the stored states of the rollouts. It runs on every replica.

The stored state decides, so a replica needs no leader, and an EdgeRollout that only seems to be gone releases
nothing. An object that a spec selects and its state does not yet is held: each node keeps what it has.
"""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from cloudcore.controllers.rollouts.snapshots import Snapshot
from cloudcore.controllers.rollouts.spec import Manifest, kind_refusal, parse_manifest, parse_rules, title_of
from cloudcore.controllers.rollouts.state import RolloutState
from cloudcore.controllers.rollouts.store import RolloutCache
from cloudcore.controllers.syncpolicy.rules import ResourceRule
from cloudcore.desired.kinds import KindRef
from cloudcore.desired.source_manager import SourceManager
from cloudcore.desired.staged import NodeRevisions, StagedObject, Version
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.kube.api import Api
from cloudcore.kube.informer import Informer, Name
from cloudcore.kube.resources import EDGE_ROLLOUTS
from kubetether.handlers import Handlers
from proto.items import Key, split_kind

Rules = dict[str, list[ResourceRule]]  # by the kind that they resolve to


@dataclass(eq=False)
class Rollout:
    """One rollout as this replica knows it."""

    name: Name
    revisions: NodeRevisions
    state: RolloutState | None = None
    created_at: str = ""
    kind_refs: frozenset[KindRef] = frozenset()
    spec_rules: Rules = field(default_factory=dict)
    state_rules: Rules = field(default_factory=dict)
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # of the revisions in use
    keys: set[Key] = field(default_factory=set)  # those that it stages
    shared: set[Key] = field(default_factory=set)  # those that another rollout selects too
    # Of its kinds, and seen to exist while it did not stage them.
    outside: set[Key] = field(default_factory=set)
    holders: frozenset[str] | None = None  # see `Staging.holders`
    held_uids: dict[Key, str] = field(default_factory=dict)  # that its objects had when those were found

    def claim_on(self, key: Key, labels: Mapping[str, str] | None) -> int | None:
        """0 if a revision in use has the object, 1 if it is only selected, and otherwise None."""
        versions = [snapshot[key] for snapshot in self.snapshots.values() if key in snapshot]
        if any(matches(self.state_rules, key, version.labels) for version in versions):
            return 0
        rules = (self.state_rules, self.spec_rules)
        return 1 if labels is not None and any(matches(some, key, labels) for some in rules) else None


def matches(rules: Rules, key: Key, labels: Mapping[str, str]) -> bool:
    return any(rule.matches(key, labels) for rule in rules.get(key.kind, ()))


def by_exact_kind(rules: Iterable[ResourceRule]) -> Rules:
    """For rules that need no lookup, which therefore apply from the start."""
    by_kind: Rules = {}
    for rule in rules:
        by_kind.setdefault(str(rule.kind_ref), []).append(rule)
    return by_kind


class Staging:
    def __init__(
        self, api: Api, desired: DesiredState, sources: SourceManager, system_namespace: str
    ) -> None:
        self.manifests = Informer(
            api, EDGE_ROLLOUTS, parse_manifest, self._manifest_changed, on_state=self._on_informer_state
        )
        # Also set if they cannot be read: an account or a cluster from before rollouts still syncs all else.
        self.manifests_answered = asyncio.Event()
        self.cache = RolloutCache(api, system_namespace, self._update)
        self.changed = Handlers[Name]()  # its spec, its state, its objects or their nodes
        self.nodes_changed = Handlers[Iterable[str]]()  # what the rollout asks of them may differ
        self.state_changed = Handlers[Name]()  # its stored state, or what it selects
        self._watches = api.watches
        self._desired = desired
        self._sources = sources
        self._system_namespace = system_namespace
        self._by_namespace: dict[str, dict[str, Rollout]] = {}
        self._owners: dict[Key, Rollout] = {}

    @property
    def has_rollouts(self) -> bool:
        return bool(self._by_namespace)

    def informers(self) -> list[Informer[Manifest]]:
        """That of the EdgeRollouts, unless they cannot be read."""
        problem = self.manifests.problem
        return [] if problem and (problem.status == 403 or problem.gone) else [self.manifests]

    def all(self) -> Iterator[Rollout]:
        return (rollout for some in self._by_namespace.values() for rollout in some.values())

    def within(self, namespace: str) -> Collection[Rollout]:
        return self._by_namespace.get(namespace, {}).values()

    def find(self, name: Name) -> Rollout | None:
        return self._by_namespace.get(name[0], {}).get(name[1])

    def owner_of(self, key: Key) -> Rollout | None:
        return self._owners.get(key)

    def claimants(self, key: Key, labels: Mapping[str, str] | None) -> list[Rollout]:
        """The rollouts that select the object. The first gets it: the one that has it already, or else the oldest."""
        claims = {rollout: rollout.claim_on(key, labels) for rollout in self.within(key.namespace)}
        claiming = [rollout for rollout, claim in claims.items() if claim is not None]
        return sorted(claiming, key=lambda rollout: (claims[rollout], rollout.created_at, rollout.name))

    def live_labels(self, key: Key) -> Mapping[str, str] | None:
        """None if the cluster has no such object."""
        source, staged = self._sources.watched(key.kind), self._desired.staged.get(key)
        return source.labels_of(key) if source and not (staged and staged.is_deleted) else None

    def last_labels(self, key: Key) -> Mapping[str, str]:
        """Also of a deleted object that is still staged."""
        source = self._sources.watched(key.kind)
        return (source.labels_of(key) if source else None) or {}

    def deselected(self, rollout: Rollout) -> list[Key]:
        """The objects that its stored state selects, and its spec no longer does."""
        return [
            key
            for key in sorted(rollout.keys)
            if matches(rollout.state_rules, key, labels := self.last_labels(key))
            and not matches(rollout.spec_rules, key, labels)
        ]

    def may_select_unseen(self, key: Key) -> bool:
        """Whether the cache lacks the object, and a rollout may turn out to stage it."""
        rules = (rule for one in self.within(key.namespace) for rule in one.state_rules.get(key.kind, ()))
        return key not in self._desired.items and any(
            rule.names is None or key.name in rule.names for rule in rules
        )

    def holders(self, rollout: Rollout) -> frozenset[str]:
        """The nodes that are assigned one of its objects."""
        if rollout.holders is None:
            assignments = {one for key in rollout.keys for one in self._desired.assignments_with(key)}
            rollout.holders = frozenset[str]().union(*(one.nodes for one in assignments))
            rollout.held_uids = {key: self._uid_of(key) for key in rollout.keys}
        return rollout.holders

    def on_lookup(self, kind_ref: KindRef) -> None:
        for rollout in [one for one in self.all() if kind_ref in one.kind_refs]:
            self._update(rollout.name)
            for key in [key for key in rollout.keys if key not in self._desired.items]:
                if source := self._sources.watched(key.kind):
                    source.on_staged(key)

    def on_item(self, key: Key) -> None:
        rollouts = [one for one in self.within(key.namespace) if key.kind in one.spec_rules | one.state_rules]
        if rollouts or key in self._owners:
            self._stage(key)
            if owner := self._owners.get(key):
                if owner.held_uids.get(key) not in (None, self._uid_of(key)):  # so other pins count
                    before, owner.holders = owner.holders or frozenset(), None
                    self.nodes_changed.notify(before | self.holders(owner))
                self.changed.notify(owner.name)

    def on_coverage(self, _assignment: Assignment, nodes: Collection[str], keys: Collection[Key]) -> None:
        for rollout in {self._owners[key] for key in keys if key in self._owners} if self._owners else ():
            rollout.holders = None
            self.nodes_changed.notify(nodes)
            self.changed.notify(rollout.name)

    def _uid_of(self, key: Key) -> str:
        return item.object_version.uid if (item := self._desired.items.get(key)) else ""

    def _on_informer_state(self) -> None:
        if self.manifests.loaded.is_set() or not self.informers():
            self.manifests_answered.set()

    def _manifest_changed(self, old: Manifest | None, new: Manifest | None) -> None:
        if old and new and (old.reference, old.rules) == (new.reference, new.rules):
            self.changed.notify(new.name)
        elif manifest := new or old:
            self._update(manifest.name)

    def _update(self, name: Name) -> None:
        if not self._watches(name[0]):
            return
        manifest, stored = self.manifests.objects.get(name), self.cache.state(name)
        rollout = self.find(name) or Rollout(name, NodeRevisions(title_of(name)))
        self._by_namespace.setdefault(name[0], {})[name[1]] = rollout
        before, kinds_before = replace(rollout.revisions), rollout.kind_refs
        state_before = rollout.state and (rollout.state.uid, rollout.state.rules)
        selection_before = rollout.spec_rules, rollout.state_rules, rollout.snapshots
        self._load(rollout, manifest, stored.state if stored else None)
        is_reselected = selection_before != (rollout.spec_rules, rollout.state_rules, rollout.snapshots)
        is_reselected |= state_before != (rollout.state and (rollout.state.uid, rollout.state.rules))
        holders_before = self.holders(rollout) if is_reselected else ()
        for key in self._candidates(rollout) if is_reselected else ():
            self._stage(key)
        self._notify_moves(rollout, before, is_reselected=is_reselected)
        self.nodes_changed.notify(holders_before)
        for kind_ref in kinds_before - rollout.kind_refs:
            self._sources.stop_using(kind_ref)
        if manifest is None and stored is None:
            del self._by_namespace[name[0]][name[1]]
            if not self._by_namespace[name[0]]:
                del self._by_namespace[name[0]]
        self.state_changed.notify(name)
        self.changed.notify(name)

    def _load(self, rollout: Rollout, manifest: Manifest | None, state: RolloutState | None) -> None:
        spec_rules, state_rules = (
            manifest.rules if manifest else (),
            parse_rules(state.rules) if state else (),
        )
        kind_refs = frozenset(rule.kind_ref for rule in (*spec_rules, *state_rules))
        for kind_ref in kind_refs - rollout.kind_refs:
            self._sources.use(kind_ref)
        rollout.state, rollout.kind_refs = state, kind_refs
        rollout.created_at = state.created_at if state else manifest.created_at if manifest else ""
        rollout.spec_rules = self._resolve(rollout.name[0], spec_rules)
        rollout.state_rules = by_exact_kind(state_rules)
        rollout.snapshots = {}
        for number in state.in_use() if state else ():
            if (
                state
                and (snapshot := self.cache.snapshot(rollout.name, state.get(number).snapshot)) is not None
            ):
                rollout.snapshots[number] = snapshot
        revisions, records = rollout.revisions, state.nodes if state else {}
        revisions.stable, revisions.failure = (state.stable, state.failure) if state else (0, "")
        revisions.given = {node: one.given for node, one in records.items() if one.given != revisions.stable}
        revisions.moved = {
            node for node, one in records.items() if one.earlier or one.given > revisions.stable
        }

    def _resolve(self, namespace: str, rules: Iterable[ResourceRule]) -> Rules:
        return by_exact_kind(
            rule._replace(kind_ref=KindRef(*split_kind(source.kind)))
            for rule in rules
            if (source := self._sources.lookup(rule.kind_ref).source)
            and not kind_refusal(rule, namespace, source.resource, self._system_namespace)
        )

    def _candidates(self, rollout: Rollout) -> set[Key]:
        """The objects that it may gain or lose. It only notes the others, since `_stage` asks every rollout."""
        candidates = rollout.keys.union(rollout.shared, *rollout.snapshots.values())
        for source in filter(None, map(self._sources.watched, rollout.spec_rules | rollout.state_rules)):
            for key, labels in source.objects(rollout.name[0]):
                if key in candidates or rollout.claim_on(key, labels) is not None:
                    candidates.add(key)
                elif key.kind in rollout.spec_rules and self.live_labels(key) is not None:
                    rollout.outside.add(key)
        return candidates

    def _stage(self, key: Key) -> None:
        labels = self.live_labels(key)
        claimants = self.claimants(key, labels)
        owner, former = claimants[0] if claimants else None, self._owners.pop(key, None)
        if owner:
            self._owners[key] = owner
        for rollout in self.within(key.namespace):
            was = key in rollout.keys, key in rollout.shared
            (rollout.keys.add if rollout is owner else rollout.keys.discard)(key)
            (rollout.shared.add if rollout in claimants and claimants[1:] else rollout.shared.discard)(key)
            if labels is None:
                rollout.outside.discard(key)
            elif rollout is not owner and key.kind in rollout.spec_rules:
                rollout.outside.add(key)
            if was != (key in rollout.keys, key in rollout.shared):
                rollout.holders = None
                self.changed.notify(rollout.name)
        old = self._desired.staged.get(key)
        versions = self._versions(owner, key, labels, old) if owner else {}
        if owner is former and versions == (old.versions if old else {}):
            return
        staged = StagedObject(owner.revisions, versions, is_deleted=labels is None) if owner else None
        self._desired.stage(key, staged)
        if source := self._sources.watched(key.kind):
            source.on_staged(key)
        elif staged is None:
            self._desired.drop(key)
        if not (old and old.is_settled and staged and staged.is_settled):
            self._desired.recheck(key)

    @staticmethod
    def _versions(
        owner: Rollout, key: Key, labels: Mapping[str, str] | None, old: StagedObject | None
    ) -> dict[int, Version | None]:
        if owner.claim_on(key, None) is None and not matches(owner.state_rules, key, labels or {}):
            return {}
        # A version that is staged already may have a later status than its snapshot.
        by_digest = {version.digest: version for version in old.known_versions()} if old else {}
        return {
            number: by_digest.setdefault(stored.digest, replace(stored))
            if (stored := snapshot.get(key))
            else None
            for number, snapshot in owner.snapshots.items()
        }

    def _notify_moves(self, rollout: Rollout, before: NodeRevisions, *, is_reselected: bool) -> None:
        now = rollout.revisions
        nodes = {node for node, _ in before.given.items() ^ now.given.items()} | (before.moved ^ now.moved)
        if is_reselected or (before.stable, before.failure) != (now.stable, now.failure):
            nodes |= self.holders(rollout)
        if nodes and (keys := [key for key in rollout.keys if not self._desired.staged[key].is_settled]):
            self._desired.keys_changed.notify(frozenset(nodes), keys)
        self.nodes_changed.notify(nodes.union(rollout.state.nodes if rollout.state else ()))
