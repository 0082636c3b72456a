"""What one node's session sees of the desired state."""

from collections.abc import Callable, Iterable, Iterator

from cloudcore.desired.logins import EMPTY_SECRET_VERSION
from cloudcore.desired.state import DesiredState
from proto.items import Item, Key, KindInfo, ObjectVersion


class NodeView:
    """One node's part of `DesiredState`. It implements `proto.sync.desired_view.DesiredView`."""

    __slots__ = ("_desired", "_node")

    def __init__(self, desired: DesiredState, node: str) -> None:
        self._desired = desired
        self._node = node

    def get(self, key: Key) -> Item | None:
        item = self._desired.get(self._node, key)
        if item and item.object_version.version == EMPTY_SECRET_VERSION:
            # A pin or a policy may have asked for the whole Secret, and emptying it is as good as deleting it.
            return None if self.is_retained(key, item.object_version.uid) else item
        return item

    def items(self, kind: str) -> Iterator[Item]:
        return (item for key in self._desired.keys_of(self._node, kind) if (item := self.get(key)))

    def kinds(self) -> set[str]:
        return self._desired.kinds_of(self._node)

    def describe(self, kind: str) -> KindInfo | None:
        return self._desired.kinds.get(kind)

    def needs(self, key: Key) -> Iterable[Key]:
        return self._desired.prerequisites(self._node, key)

    def body_maker(self, key: Key, version: ObjectVersion) -> Callable[[], bytes] | None:
        return self._desired.templates.body_maker(self._node, key, version)

    def may_exist(self, key: Key) -> bool:
        return key in self._desired.unconfirmed

    def is_retained(self, key: Key, uid: str) -> bool:
        retainers = self._desired.retainers
        if self.is_unwatched(key) or self._desired.is_held(self._node, key):
            return True
        return any(retains(self._node, key, uid) for retains in retainers)

    def is_unwatched(self, key: Key) -> bool:
        return self._desired.is_unwatched(key)

    def referrers(self, kind: str) -> Iterable[str]:
        return self._desired.referrers.get(self._node, {}).get(kind, ())

    def frozen(self) -> frozenset[str]:
        return self._desired.frozen
