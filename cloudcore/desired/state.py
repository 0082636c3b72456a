"""The objects that can be synced, and the assignments that say which nodes should hold which of them.

A key is desired on a node while its object exists and an assignment covers that (node, key) pair. The cost of
a change is proportional to the pairs that it touches, and handlers are notified of only those pairs.

No method awaits, and the hub builds batches only between turns of the event loop. So whatever a controller
does in one synchronous pass reaches the nodes as one change.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set

from kubetether.handlers import Handlers
from proto.items import Item, Key, KindInfo
from proto.sync.packing import Packer


class Assignment:
    """The reason that some nodes hold some keys: a pin, a policy, a pod or a work item.

    Change it only through `DesiredState`.
    """

    __slots__ = ("as_tuple", "keys", "kinds", "last", "nodes", "owner", "receipts", "uid")

    def __init__(
        self, owner: str, *, uid: str | None = None, receipts: bool = False, last: Key | None = None
    ) -> None:
        self.owner = owner  # for people, such as "SyncPolicy shop/tills"
        self.uid = uid  # a pin assigns only the object with this UID
        self.receipts = receipts
        self.last = last  # this key is stored no earlier than the assignment's other keys
        self.keys: set[Key] = set()
        self.nodes: set[str] = set()
        self.kinds: frozenset[str] = frozenset()
        self.as_tuple = (self,)  # shared by all pairs with no other assignment, which saves memory


class DesiredState:
    def __init__(self) -> None:
        self.items: dict[Key, Item] = {}
        self.kinds: dict[str, KindInfo] = {}
        self.frozen: frozenset[str] = frozenset()
        self.unconfirmed: set[Key] = set()  # not in `items`, but the informer may only be lagging
        self.packer = Packer()
        # By node and kind: the kinds whose objects can refer to that kind, as pods do to Secrets.
        self.referrers: dict[str, Mapping[str, tuple[str, ...]]] = {}
        self.key_changed = Handlers[str, Key]()  # the desired state of this node and key may differ
        self.assignment_changed = Handlers[Key]()  # the key got its first assignment, or lost its last
        self.kinds_changed = Handlers[Iterable[str]]()  # these nodes' kinds, or `frozen`, differ
        self.retention_changed = Handlers[str | None, Key | None]()  # see `recheck_retained`
        # Each is called with a node, a key and a UID. If one returns True, the node keeps that unassigned
        # object.
        self.retainers: list[Callable[[str, Key, str], bool]] = []
        self._unloaded: dict[str, Set[str]] = {}
        self._by_key: dict[Key, set[Assignment]] = {}
        self._by_node: dict[str, dict[str, dict[Key, tuple[Assignment, ...]]]] = {}
        self._declaring_kinds: set[Assignment] = set()

    def get(self, node: str, key: Key) -> Item | None:
        """The object, if it is desired on the node."""
        item = self.items.get(key)
        if item is not None:
            for assignment in self._pair_assignments(node, key):
                if assignment.uid is None or assignment.uid == item.object_version.uid:
                    return item
        return None

    def assignments_of(self, node: str, key: Key) -> list[Assignment]:
        """The assignments that put the current object on the node."""
        item = self.items.get(key)
        return (
            [one for one in self._pair_assignments(node, key) if one.uid in (None, item.object_version.uid)]
            if item
            else []
        )

    def is_assigned(self, key: Key) -> bool:
        return key in self._by_key

    def prerequisites(self, node: str, key: Key) -> Iterable[Key]:
        """The keys that the node must store no later than this one."""
        for assignment in self._pair_assignments(node, key):
            if assignment.last == key:
                return sorted(assignment.keys - {key})
        return ()

    def keys_of(self, node: str, kind: str) -> Iterable[Key]:
        return self._by_node.get(node, {}).get(kind, ())

    def kinds_of(self, node: str) -> set[str]:
        declared = (
            kind
            for assignment in self._declaring_kinds
            if node in assignment.nodes
            for kind in assignment.kinds
        )
        return {*self._by_node.get(node, ()), *declared}

    def register_kind(self, info: KindInfo) -> None:
        """Call this before putting an item of the kind."""
        if self.kinds.get(info.kind) != info:
            self.kinds[info.kind] = info
            self.kinds_changed.notify(self._by_node)

    def put(self, item: Item) -> None:
        old = self.items.get(item.key)
        if old is None or old.object_version != item.object_version:
            self.items[item.key] = item
            self.unconfirmed.discard(item.key)
            if old is not None and old.loaded and item.key in self._by_key:
                self.packer.remember_base(old)
            self._notify_assigned_nodes(item.key)
        elif item.loaded and not old.loaded:
            self.items[item.key] = item
            self._notify_assigned_nodes(item.key)

    def drop(self, key: Key) -> None:
        if self.items.pop(key, None) is not None:
            self._notify_assigned_nodes(key)

    def mark_absent(self, key: Key) -> None:
        """An unconfirmed key turned out not to exist."""
        if key in self.unconfirmed:
            self.unconfirmed.remove(key)
            self._notify_assigned_nodes(key)

    def freeze(self, unloaded: Set[str], controller: str = "sync") -> None:
        """Sets the kinds or apiVersions that a controller has not loaded. None is sent or deleted."""
        self._unloaded[controller] = unloaded
        if (frozen := frozenset[str]().union(*self._unloaded.values())) != self.frozen:
            self.frozen = frozen
            self.kinds_changed.notify(self._by_node)

    def declare_kinds(self, assignment: Assignment, kinds: Set[str]) -> None:
        """Makes the assignment's nodes serve these kinds, even while they hold no object of them."""
        assignment.kinds = frozenset(kinds)
        (self._declaring_kinds.add if kinds else self._declaring_kinds.discard)(assignment)
        self.kinds_changed.notify(assignment.nodes)

    def add_key(self, assignment: Assignment, key: Key) -> None:
        if key not in assignment.keys:
            assignment.keys.add(key)
            self._by_key.setdefault(key, set()).add(assignment)
            for node in assignment.nodes:
                self._add_pair(assignment, node, key)
            if len(self._by_key[key]) == 1:
                self.assignment_changed.notify(key)

    def remove_key(self, assignment: Assignment, key: Key) -> None:
        if key in assignment.keys:
            assignment.keys.remove(key)
            self._by_key[key].remove(assignment)
            if not self._by_key[key]:
                del self._by_key[key]
                self.assignment_changed.notify(key)
            for node in assignment.nodes:
                self._remove_pair(assignment, node, key)

    def add_node(self, assignment: Assignment, node: str) -> None:
        if node not in assignment.nodes:
            assignment.nodes.add(node)
            for key in assignment.keys:
                self._add_pair(assignment, node, key)
            if assignment.kinds:
                self.kinds_changed.notify([node])

    def remove_node(self, assignment: Assignment, node: str) -> None:
        if node in assignment.nodes:
            assignment.nodes.remove(node)
            for key in assignment.keys:
                self._remove_pair(assignment, node, key)

    def assign(self, assignment: Assignment, nodes: Set[str], keys: Set[Key]) -> None:
        """Makes the assignment cover exactly these, touching only the pairs that differ."""
        for node in assignment.nodes - nodes:
            self.remove_node(assignment, node)
        for key in assignment.keys - keys:
            self.remove_key(assignment, key)
        for key in keys - assignment.keys:
            self.add_key(assignment, key)
        for node in nodes - assignment.nodes:
            self.add_node(assignment, node)

    def release(self, assignment: Assignment) -> None:
        self.assign(assignment, frozenset(), frozenset())
        self._declaring_kinds.discard(assignment)

    def recheck_retained(self, *, node: str | None = None, key: Key | None = None) -> None:
        """Call this when a retainer's answer may have changed. None stands for all nodes, or all keys."""
        self.retention_changed.notify(node, key)

    def _pair_assignments(self, node: str, key: Key) -> tuple[Assignment, ...]:
        try:
            return self._by_node[node][key.kind][key]
        except KeyError:
            return ()

    def _add_pair(self, assignment: Assignment, node: str, key: Key) -> None:
        keys = self._by_node.setdefault(node, {}).setdefault(key.kind, {})
        keys[key] = keys[key] + assignment.as_tuple if key in keys else assignment.as_tuple
        self.key_changed.notify(node, key)

    def _remove_pair(self, assignment: Assignment, node: str, key: Key) -> None:
        kinds = self._by_node[node]
        keys = kinds[key.kind]
        if others := tuple(other for other in keys[key] if other is not assignment):
            keys[key] = others
        else:
            del keys[key]
            if not keys:
                del kinds[key.kind]
            if not kinds:
                del self._by_node[node]
        self.key_changed.notify(node, key)

    def _notify_assigned_nodes(self, key: Key) -> None:
        for assignment in self._by_key.get(key, ()):
            for node in assignment.nodes:
                self.key_changed.notify(node, key)


class NodeView:
    """One node's part of `DesiredState`. It implements `proto.sync.cloud.DesiredView`."""

    def __init__(self, desired: DesiredState, node: str) -> None:
        self._desired = desired
        self._node = node

    def get(self, key: Key) -> Item | None:
        return self._desired.get(self._node, key)

    def items(self, kind: str) -> Iterator[Item]:
        return (item for key in self._desired.keys_of(self._node, kind) if (item := self.get(key)))

    def kinds(self) -> set[str]:
        return self._desired.kinds_of(self._node)

    def describe(self, kind: str) -> KindInfo | None:
        return self._desired.kinds.get(kind)

    def needs(self, key: Key) -> Iterable[Key]:
        return self._desired.prerequisites(self._node, key)

    def may_exist(self, key: Key) -> bool:
        return key in self._desired.unconfirmed

    def is_retained(self, key: Key, uid: str) -> bool:
        return any(retains(self._node, key, uid) for retains in self._desired.retainers)

    def referrers(self, kind: str) -> Iterable[str]:
        return self._desired.referrers.get(self._node, {}).get(kind, ())

    def frozen(self) -> frozenset[str]:
        return self._desired.frozen
