"""What the cloud's half of sync asks about the desired state."""

from collections.abc import Callable, Iterable
from typing import Protocol

from proto.items import Item, Key, KindInfo, ObjectVersion


class DesiredView(Protocol):
    """The desired state of one node."""

    def get(self, key: Key) -> Item | None: ...
    def items(self, kind: str) -> Iterable[Item]: ...
    def kinds(self) -> Iterable[str]: ...
    def describe(self, kind: str) -> KindInfo | None: ...
    def frozen(self) -> frozenset[str]: ...

    def needs(self, key: Key) -> Iterable[Key]:
        """The keys that must be stored no later than this key, if their objects exist."""

    def body_maker(self, key: Key, version: ObjectVersion) -> Callable[[], bytes] | None:
        """For a present or earlier version that was made for this node: a function that makes its body again."""

    def may_exist(self, key: Key) -> bool:
        """Whether the object may exist although the desired state does not have it."""

    def is_retained(self, key: Key, uid: str) -> bool:
        """Whether the node keeps this object unchanged although it is no longer assigned."""

    def is_unwatched(self, key: Key) -> bool:
        """Whether the object is in a namespace that the cloud does not watch. It is then retained for good."""

    def referrers(self, kind: str) -> Iterable[str]:
        """The kinds whose objects may need objects of this kind."""
