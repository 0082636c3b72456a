"""Digests of what a policy has selected, which show a reader whether its status is up to date. No I/O.

There is one digest for each kind, because all watchers see changes in the same order only within a kind. A
digest is the XOR of its members' hashes, so an update takes constant time. The format is stored in the
policy's status.
"""

import hashlib
from collections.abc import Collection, Iterable, Set

import msgspec

from cloudcore.controllers.syncpolicy.rules import ResourceRule
from cloudcore.kube.resources import CLUSTER_SYNC_POLICIES, SYNC_POLICIES
from cloudcore.templates.values import Lookup, NodeValues
from proto.items import Item, Key
from proto.sync.device_status import hash_without_status

NODES_PART = "nodes"  # the key of the nodes' digest, which cannot collide with a kind
VALUES_PART = "values"  # only while the policy selects a template

_POLICY_KINDS = (SYNC_POLICIES.item_kind, CLUSTER_SYNC_POLICIES.item_kind)
_DIGEST_BYTES = 16


def object_hash(item: Item, rules: Collection[ResourceRule] = ()) -> int:
    """`rules` are those of the policy that match the object."""
    version = item.object_version.version
    if item.key.kind in _POLICY_KINDS:
        # A policy may select itself. With its resourceVersion in the hash, each status write would cause
        # another.
        version = str(msgspec.json.decode(item.body)["metadata"]["generation"])
    elif rules and all(rule.status_seconds for rule in rules):
        # The policy sends it only to the node whose status it has, so a new status changes nothing.
        version = hash_without_status(item).hex()
    return _hash(item.key.namespace, item.key.name, item.object_version.uid, version)


def values_digest(lookups: Set[Lookup], nodes: Iterable[NodeValues]) -> str:
    """Of the nodes' values that the templates use. A label changes what a node should hold, and no other digest."""
    ordered, digest = sorted(lookups), 0
    for node in nodes:
        digest ^= _hash(node.name, node.encode(ordered).decode())
    return digest.to_bytes(_DIGEST_BYTES).hex()


def _hash(*fields: str) -> int:
    return int.from_bytes(hashlib.sha256("/".join(fields).encode()).digest()[:_DIGEST_BYTES])


class SelectionDigests:
    def __init__(self) -> None:
        self._members: dict[Key, int] = {}
        self._digests: dict[str, int] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._members

    def set_object(self, key: Key, hashed: int | None) -> bool:
        """`hashed` is None for an object that is not selected. Returns whether anything changed."""
        before = self._members.pop(key, None)
        if hashed is not None:
            self._members[key] = hashed
        self._digests[key.kind] = self._digests.get(key.kind, 0) ^ (before or 0) ^ (hashed or 0)
        return before != hashed

    def set_node(self, name: str, uid: str | None) -> None:
        self.set_object(Key(NODES_PART, "", name), None if uid is None else _hash(name, uid))

    def digest(self, part: str) -> str:
        """`part` is a kind, or `NODES_PART`."""
        return self._digests.get(part, 0).to_bytes(_DIGEST_BYTES).hex()
