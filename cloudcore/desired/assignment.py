"""An assignment: some nodes should hold some keys."""

from collections.abc import Callable, Collection, Mapping

from proto.items import Key

_MAX_COPIED = 4  # a snapshot of more is kept, and shared by the notifications until the set changes
_NO_KEYS = frozenset[Key]()


def _any_labels(_key: Key, _labels: Mapping[str, str]) -> bool:
    return True


class Assignment:
    """The reason that some nodes hold some keys: a pin, a policy, a pod or a work item.

    Change it only through `DesiredState`.
    """

    __slots__ = (
        "by_kind",
        "keys",
        "kinds",
        "last",
        "nodes",
        "owner",
        "pull_secrets",
        "receipts",
        "selects",
        "shared_keys",
        "shared_nodes",
        "uid",
    )

    def __init__(
        self, owner: str, *, uid: str | None = None, receipts: bool = False, last: Key | None = None
    ) -> None:
        self.owner = owner  # for people, such as "SyncPolicy shop/tills"
        self.uid = uid  # a pin assigns only the object with this UID
        self.receipts = receipts
        self.last = last  # this key is stored no earlier than the assignment's other keys
        # For a staged object, whose labels differ by revision: whether it delivers a version with these.
        self.selects: Callable[[Key, Mapping[str, str]], bool] = _any_labels
        self.pull_secrets: frozenset[Key] = _NO_KEYS  # the keys that it needs only for their registry logins
        self.keys: set[Key] = set()
        self.by_kind: dict[str, dict[Key, None]] = {}  # the same keys
        self.nodes: set[str] = set()
        self.kinds: frozenset[str] = frozenset()  # declared, whether or not it has keys of them
        self.shared_keys: frozenset[Key] | None = None
        self.shared_nodes: frozenset[str] | None = None

    def snapshot_keys(self) -> Collection[Key]:
        if len(self.keys) <= _MAX_COPIED:
            return tuple(self.keys)
        self.shared_keys = self.shared_keys or frozenset(self.keys)
        return self.shared_keys

    def snapshot_nodes(self) -> Collection[str]:
        if len(self.nodes) <= _MAX_COPIED:
            return tuple(self.nodes)
        self.shared_nodes = self.shared_nodes or frozenset(self.nodes)
        return self.shared_nodes
