"""The objects that can be synced, and the assignments that say which nodes should hold which of them.

A key is desired on a node while its object exists and an assignment covers that (node, key) pair. Nothing is
kept for a pair: assignments are indexed by key and by node, and handlers are notified of many pairs at once. So
the cost of a change follows the number of its nodes plus the number of its keys.

An assignment may deliver a variant of an object: its own version, with the same key and UID. Its nodes get that
even if another assignment gives them the whole object. A node must not have two variants of one key.

An object under a rollout is `staged`: each node that is assigned it gets the version of its own revision.
If that version is a template, the node gets it filled in. A node for which that fails keeps what it stores.

No method awaits, and the hub builds batches only between turns of the event loop. So whatever a controller
does in one synchronous pass reaches the nodes as one change.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set

from cloudcore.desired.assignment import Assignment as Assignment
from cloudcore.desired.logins import LOGIN_KINDS, without_logins
from cloudcore.desired.node_index import NodeIndex
from cloudcore.desired.staged import Hold, StagedObject
from cloudcore.templates.store import TemplateStore
from cloudcore.templates.template import TEMPLATE_KIND, FillProblem
from cloudcore.templates.values import NodeValues
from kubetether.handlers import Handlers
from proto.items import Item, Key, KindInfo
from proto.names import SHARDS
from proto.sync.packing import Packer


class DesiredState:
    def __init__(self, indexed_shards: frozenset[int] = frozenset(range(SHARDS))) -> None:
        self.items: dict[Key, Item] = {}
        self.kinds: dict[str, KindInfo] = {}
        self.frozen: frozenset[str] = frozenset()
        self.unconfirmed: set[Key] = set()  # not in `items`, but the informer may only be lagging
        self.staged: dict[Key, StagedObject] = {}  # change it only with `stage`
        self.templates = TemplateStore()
        self.packer = Packer()
        # By node and kind: the kinds whose objects can refer to that kind, as pods do to Secrets.
        self.referrers: dict[str, Mapping[str, tuple[str, ...]]] = {}
        # The desired state of each of these keys may differ on each of these nodes. Handlers may keep both.
        self.keys_changed = Handlers[Collection[str], Collection[Key]]()
        self.values_changed = Handlers[str]()  # this node has another value for some template
        self.assignment_changed = Handlers[Key]()  # the key got its first assignment, or lost its last
        # The assignment has gained or lost these pairs: one key on all its nodes, or all its keys on some nodes.
        self.coverage_changed = Handlers[Assignment, Collection[str], Collection[Key]]()
        self.kinds_changed = Handlers[Iterable[str]]()  # these nodes' kinds, or `frozen`, differ
        self.retention_changed = Handlers[str | None, Key | None]()  # see `recheck_retained`
        # Each is called with a node, a key and a UID. If one returns True, the node keeps that unassigned
        # object.
        self.retainers: list[Callable[[str, Key, str], bool]] = []
        self.is_unwatched: Callable[[Key], bool] = lambda _: False  # such objects are retained too
        # Of a node. The answer may change only with a new session, which compares everything again.
        self.is_sent_no_logins: Callable[[str], bool] = lambda _: False
        # For an assignment's `last` key: the keys of other assignments that are to be stored no later.
        self.stored_before: Callable[[Key], Iterable[Key]] = lambda _: ()
        self._variants: dict[Key, dict[Assignment, Item]] = {}
        self._unsettled: set[Key] = set()  # staged, and some revision in use differs from the cluster
        self._unloaded: dict[str, Set[str]] = {}
        self._by_key: dict[Key, dict[Assignment, None]] = {}
        self._index = NodeIndex(indexed_shards)
        self._declaring_kinds: set[Assignment] = set()

    def index_shards(self, shards: frozenset[int]) -> None:
        """Makes the index by node cover these shards. It changes no answer."""
        self._index.set_shards(shards)

    def get(self, node: str, key: Key) -> Item | None:
        """The object, if it is desired on the node."""
        item = self.unfilled(node, key)
        if key.kind in LOGIN_KINDS and item and self.is_sent_no_logins(node):
            return without_logins(item, self.assignments_of(node, key))
        if self.templates.by_key and item and key in self.templates.by_key:
            return self.templates.fill(node, item)
        return item

    def unfilled(self, node: str, key: Key) -> Item | None:
        """The version that the node is assigned, with any logins."""
        if self.staged and key in self.staged:
            version = self.staged[key].version_on(node)
            return version.item if version and self.assignments_of(node, key) else None
        item = self.items.get(key)
        if item is not None:
            if key in self._variants and (variant := self._variant_on(node, item)):
                return variant
            of_key = self._by_key.get(key, ())
            for assignment in self._candidates(node, key) if len(of_key) > 1 else of_key:
                if (
                    node in assignment.nodes
                    and key in assignment.keys
                    and (assignment.uid is None or assignment.uid == item.object_version.uid)
                ):
                    return item
        return None

    def assignments_of(self, node: str, key: Key) -> list[Assignment]:
        """The assignments that put the node's version of the object on it."""
        items, assignments = [self.items.get(key)], self._pair_assignments(node, key)
        if staged := self.staged.get(key):
            if (version := staged.version_on(node)) is None:
                return []
            items.append(version.item)  # it has another UID if the object was created again since
            assignments = [one for one in assignments if one.selects(key, version.labels)]
        uids = [item.object_version.uid for item in items if item]
        return [one for one in assignments if one.uid in (None, *uids)] if uids else []

    def is_held(self, node: str, key: Key) -> bool:
        """Whether the node is assigned the key and has no version of it, and keeps whatever it stores."""
        if self.fill_problem(node, key):
            return True
        staged = self.staged.get(key)
        if staged is None or staged.version_on(node) or not staged.is_kept_by(node):
            return False
        return bool(self._pair_assignments(node, key))

    def held_back(self, node: str, key: Key) -> Hold | None:
        """Why the node, although it is assigned the key, does not get the version that the cluster has."""
        if problem := self.fill_problem(node, key):
            return Hold(problem.message, failed=True)
        hold = staged.hold_on(node) if (staged := self.staged.get(key)) else None
        return hold if hold and self._pair_assignments(node, key) else None

    def held_keys(self, node: str) -> list[Key]:
        """Those for which `held_back` has a cause."""
        return [key for key in self._unsettled.union(self.templates_on(node)) if self.held_back(node, key)]

    def templates_on(self, node: str) -> set[Key]:
        """The node's keys that have a template among their versions."""
        if not (templates := self.templates.by_key.keys()):
            return set()
        assignments = self._index.assignments_on(node).get(TEMPLATE_KIND, ())
        return set[Key]().union(*(templates & one.keys for one in assignments))

    def fill_problem(self, node: str, key: Key) -> FillProblem | None:
        """Why the node's version, which is a template, cannot be filled in for it."""
        item = self.unfilled(node, key) if key in self.templates.by_key else None
        return self.templates.problem(node, item) if item else None

    def assignments_with(self, key: Key) -> list[Assignment]:
        """The assignments of the key on any node, except pins of another object of that name."""
        uid = item.object_version.uid if (item := self.items.get(key)) else None
        return [one for one in self._by_key.get(key, ()) if one.uid in (None, uid)]

    def variant(self, assignment: Assignment, key: Key) -> Item | None:
        return self._variants[key].get(assignment) if key in self._variants else None

    def is_assigned(self, key: Key) -> bool:
        return key in self._by_key

    def needs_body(self, key: Key) -> bool:
        return key in self._by_key or key in self.staged

    def prerequisites(self, node: str, key: Key) -> Iterable[Key]:
        """The keys that the node must store no later than this one."""
        of_key = self._by_key.get(key, ())
        for assignment in self._candidates(node, key) if len(of_key) > 1 else of_key:
            if assignment.last == key and node in assignment.nodes:
                return [*sorted(assignment.keys - {key}), *self.stored_before(key)]
        return ()

    def keys_of(self, node: str, kind: str) -> Collection[Key]:
        parts = [assignment.by_kind[kind] for assignment in self._index.assignments_on(node).get(kind, ())]
        return parts[0] if len(parts) == 1 else {key: None for part in parts for key in part}

    def receipt_assignments(self, node: str) -> Iterator[Assignment]:
        """The node's assignments that ask for receipts. One may come twice."""
        return (one for some in self._index.assignments_on(node).values() for one in some if one.receipts)

    def has_receipts(self, node: str) -> bool:
        """Whether `receipt_assignments` has any. Every change asks this for each node, so it makes few calls."""
        for some in self._index.assignments_on(node).values():
            for one in some:
                if one.receipts:
                    return True
        return False

    def kinds_of(self, node: str) -> set[str]:
        declared = (
            kind
            for assignment in self._declaring_kinds
            if node in assignment.nodes
            for kind in assignment.kinds
        )
        return {*self._index.assignments_on(node), *declared}

    def register_kind(self, info: KindInfo) -> None:
        """Call this before putting an item of the kind."""
        if self.kinds.get(info.kind) != info:
            self.kinds[info.kind] = info
            self.kinds_changed.notify(self._index.by_node)

    def put(self, item: Item) -> None:
        old = self.items.get(item.key)
        if old is None or old.object_version != item.object_version:
            self.items[item.key] = item
            self.unconfirmed.discard(item.key)
            self._observe(item.key)
            is_edit = old is not None and old.object_version.uid == item.object_version.uid
            unaffected = self._variants.get(item.key, ()) if is_edit else ()
            affected = [one for one in self._by_key.get(item.key, ()) if one not in unaffected]
            if old is not None and old.loaded and affected:
                self.packer.remember_base(old)
            for assignment in affected:
                self._notify_key(assignment, item.key)
        elif item.loaded and not old.loaded:
            self.items[item.key] = item
            self._observe(item.key)
            self.recheck(item.key)

    def unload(self, item: Item) -> None:
        """Replaces an object that is not assigned with the same version, without its body."""
        self.items[item.key] = item
        self._observe(item.key)

    def set_values(self, values: NodeValues) -> None:
        if keys := self.templates.set_values(values):
            if assigned := [key for key in keys if self._pair_assignments(values.name, key)]:
                self.keys_changed.notify((values.name,), assigned)
            self.values_changed.notify(values.name)

    def stage(self, key: Key, staged: StagedObject | None) -> None:
        """None ends the staging. No handler is notified: call `recheck`, or `keys_changed` for some nodes."""
        old = self.staged.pop(key, None)
        for one in filter(None, (old, staged)):  # after a restart, nodes store versions that were never live
            for version in one.known_versions():
                self.packer.remember_base(version.item)
        if staged:
            self.staged[key] = staged
            if item := self.items.get(key):
                self.packer.remember_base(item)
        self._observe(key)

    def recheck(self, key: Key) -> None:
        """Notifies the handlers that the key may have changed on all its nodes."""
        for assignment in self._by_key.get(key, ()):
            self._notify_key(assignment, key)

    def set_variant(self, assignment: Assignment, key: Key, variant: Item | None) -> None:
        """The assignment must have the key. Call this again in the pass in which the object changes.

        None makes the assignment deliver the whole object again.
        """
        old = self.variant(assignment, key)
        if (old and old.object_version) == (variant and variant.object_version):
            return
        self._forget_variant(assignment, key)
        if variant:
            self._variants.setdefault(key, {})[assignment] = variant
        self._notify_key(assignment, key)

    def drop(self, key: Key) -> None:
        if self.items.pop(key, None) is not None:
            self._observe(key)
            self.recheck(key)

    def mark_absent(self, key: Key) -> None:
        """An unconfirmed key turned out not to exist."""
        if key in self.unconfirmed:
            self.unconfirmed.remove(key)
            self.recheck(key)

    def freeze(self, unloaded: Set[str], controller: str = "sync") -> None:
        """Sets the kinds or apiVersions that a controller has not loaded. None is sent or deleted."""
        self._unloaded[controller] = unloaded
        if (frozen := frozenset[str]().union(*self._unloaded.values())) != self.frozen:
            self.frozen = frozen
            self.kinds_changed.notify(self._index.by_node)

    def declare_kinds(self, assignment: Assignment, kinds: Set[str]) -> None:
        """Makes the assignment's nodes serve these kinds, even while they hold no object of them."""
        assignment.kinds = frozenset(kinds)
        (self._declaring_kinds.add if kinds else self._declaring_kinds.discard)(assignment)
        self.kinds_changed.notify(assignment.nodes)

    def add_key(self, assignment: Assignment, key: Key) -> None:
        if key in assignment.keys:
            return
        assignment.keys.add(key)
        assignment.shared_keys = None
        if key.kind not in assignment.by_kind:
            assignment.by_kind[key.kind] = {}
            self._index.with_keys[assignment] = None
            self._index.add(assignment, assignment.nodes, (key.kind,))
        assignment.by_kind[key.kind][key] = None
        self._by_key.setdefault(key, {})[assignment] = None
        self._notify_key(assignment, key)
        if len(self._by_key[key]) == 1:
            self.assignment_changed.notify(key)
        self.coverage_changed.notify(assignment, assignment.snapshot_nodes(), (key,))

    def remove_key(self, assignment: Assignment, key: Key) -> None:
        if key not in assignment.keys:
            return
        assignment.keys.remove(key)
        assignment.shared_keys = None
        del assignment.by_kind[key.kind][key]
        if not assignment.by_kind[key.kind]:
            del assignment.by_kind[key.kind]
            self._index.remove(assignment, assignment.nodes, (key.kind,))
        if not assignment.keys:
            del self._index.with_keys[assignment]
        self._forget_variant(assignment, key)
        del self._by_key[key][assignment]
        if not self._by_key[key]:
            del self._by_key[key]
            self.assignment_changed.notify(key)
        self._notify_key(assignment, key)
        self.coverage_changed.notify(assignment, assignment.snapshot_nodes(), (key,))

    def add_node(self, assignment: Assignment, node: str) -> None:
        if node not in assignment.nodes:
            self._add_nodes(assignment, (node,))

    def remove_node(self, assignment: Assignment, node: str) -> None:
        if node in assignment.nodes:
            self._remove_nodes(assignment, (node,))

    def assign(self, assignment: Assignment, nodes: Set[str], keys: Set[Key]) -> None:
        """Makes the assignment cover exactly these. Handlers are notified of only the pairs that differ."""
        if removed := assignment.nodes - nodes:
            self._remove_nodes(assignment, frozenset(removed))
        for key in assignment.keys - keys:
            self.remove_key(assignment, key)
        for key in keys - assignment.keys:
            self.add_key(assignment, key)
        if added := nodes - assignment.nodes:
            self._add_nodes(assignment, frozenset(added))

    def release(self, assignment: Assignment) -> None:
        self.assign(assignment, frozenset(), frozenset())
        self._declaring_kinds.discard(assignment)

    def recheck_retained(self, *, node: str | None = None, key: Key | None = None) -> None:
        """Call this when a retainer's answer may have changed. None stands for all nodes, or all keys."""
        self.retention_changed.notify(node, key)

    def _observe(self, key: Key) -> None:
        if (staged := self.staged.get(key)) and not staged.is_deleted and key in self.items:
            staged.observe(self.items[key])
        (self._unsettled.add if staged and not staged.is_settled else self._unsettled.discard)(key)
        snapshots = [version.item for version in staged.known_versions()] if staged else []
        self.templates.track(key, [self.items[key], *snapshots] if key in self.items else snapshots)

    def _candidates(self, node: str, key: Key) -> Collection[Assignment]:
        """The assignments of the key, or those of the node if they are fewer. They may not cover the pair."""
        of_key = self._by_key.get(key, ())
        if len(of_key) > 1 and self._index.covers(node):
            of_node = self._index.by_node.get(node, {}).get(key.kind, ())
            if len(of_node) <= 1:
                return of_node
            # Many pins, or many pods that share a Secret.
            fewer, more = (of_node, of_key) if len(of_node) < len(of_key) else (of_key, of_node)
            return list(filter(more.__contains__, fewer))
        return of_key

    def _variant_on(self, node: str, whole: Item) -> Item | None:
        variants = self._variants[whole.key]
        for assignment in self._candidates(node, whole.key):
            if node in assignment.nodes and (variant := variants.get(assignment)):
                return variant if variant.object_version.uid == whole.object_version.uid else None
        return None

    def _forget_variant(self, assignment: Assignment, key: Key) -> None:
        if key in self._variants and (old := self._variants[key].pop(assignment, None)):
            self.packer.remember_base(old)
            if not self._variants[key]:
                del self._variants[key]

    def _pair_assignments(self, node: str, key: Key) -> list[Assignment]:
        return [one for one in self._candidates(node, key) if node in one.nodes and key in one.keys]

    def _add_nodes(self, assignment: Assignment, nodes: Collection[str]) -> None:
        assignment.nodes.update(nodes)
        assignment.shared_nodes = None
        if assignment.keys:
            self._index.add(assignment, nodes, assignment.by_kind)
            self._notify_nodes(assignment, nodes)
        if assignment.kinds:
            self.kinds_changed.notify(nodes)

    def _remove_nodes(self, assignment: Assignment, nodes: Collection[str]) -> None:
        assignment.nodes.difference_update(nodes)
        assignment.shared_nodes = None
        if assignment.keys:
            self._index.remove(assignment, nodes, assignment.by_kind)
            self._notify_nodes(assignment, nodes)
        if assignment.kinds:
            self.kinds_changed.notify(nodes)

    def _notify_nodes(self, assignment: Assignment, nodes: Collection[str]) -> None:
        keys = assignment.snapshot_keys()
        self.keys_changed.notify(nodes, keys)
        self.coverage_changed.notify(assignment, nodes, keys)

    def _notify_key(self, assignment: Assignment, key: Key) -> None:
        if assignment.nodes:
            self.keys_changed.notify(assignment.snapshot_nodes(), (key,))
