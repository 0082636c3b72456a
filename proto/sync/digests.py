"""The hash tree that the two ends use to find which objects of one kind differ.

An item's position is the SHA-256 of `namespace/name` in hex, and a branch holds the items whose position
starts with its path. A digest covers the sorted content hashes of a branch, so the order of arrival does not
matter.
"""

import hashlib
import zlib
from bisect import bisect_left
from collections.abc import Iterable

from proto.codec import encode
from proto.errors import ProtocolError
from proto.items import Key, KindInfo, ObjectVersion
from proto.limits import MAX_LEAVES, MAX_OBJECTS, MAX_PATHS
from proto.messages import Branch, Branches, Inspect, Leaf
from proto.sync.surplus import Surplus

DIGITS = "0123456789abcdef"
_MAX_DEPTH = 16
_MAX_SCAN_PATHS = 2 * MAX_OBJECTS  # a real tree has fewer branches than entries

Entry = tuple[Key, ObjectVersion]


def digest(entries: Iterable[Entry]) -> bytes:
    """Empty for no entries, which keeps sparse branches small."""
    hashes = sorted(object_version.hash for _, object_version in entries)
    return hashlib.sha256(b"".join(hashes)).digest()[:16] if hashes else b""


def description_crc(info: KindInfo) -> int:
    return zlib.crc32(encode(info))


def _position(key: Key) -> str:
    return hashlib.sha256(f"{key.namespace}/{key.name}".encode()).hexdigest()[:_MAX_DEPTH]


class HashTree:
    """A snapshot of one kind."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        positioned = sorted((_position(entry[0]), entry) for entry in entries)
        self._positions = [position for position, _ in positioned]
        self._entries = [entry for _, entry in positioned]

    def under(self, path: str) -> list[Entry]:
        return self._entries[bisect_left(self._positions, path) : bisect_left(self._positions, path + "g")]

    def branch(self, path: str) -> Branch:
        entries = self.under(path)
        if len(entries) <= MAX_LEAVES or len(path) >= _MAX_DEPTH:
            return Branch(
                leaves=tuple(
                    Leaf(key.namespace, key.name, *object_version) for key, object_version in entries
                )
            )
        return Branch(children=tuple(digest(self.under(path + digit)) for digit in DIGITS))


class StoreScan:
    """Finds what the edge stores of one kind. It descends only into branches that differ from `expected`.

    An entry whose key is not expected goes to `surplus`. What is still there at the end is added to `found`.
    """

    def __init__(
        self, kind: str, expected: Iterable[Entry], *, max_entries: int, surplus: Surplus | None = None
    ) -> None:
        self.found: dict[Key, ObjectVersion] = {}
        self._kind = kind
        self._expected = HashTree(expected)
        self._expected_keys = {key for key, _ in self._expected.under("")}
        self._surplus = surplus or Surplus()
        self._max_entries = max_entries
        self._path_count = 0
        self._queued_paths = [""]
        self._requested_paths: tuple[str, ...] = ()

    def next_request(self) -> Inspect | None:
        """The next request, or None once `found` is complete."""
        self._requested_paths = tuple(self._queued_paths[-MAX_PATHS:])
        del self._queued_paths[-MAX_PATHS:]
        if self._requested_paths:
            return Inspect(self._kind, self._requested_paths)
        self.found.update(self._surplus.take())
        return None

    def receive(self, reply: Branches) -> None:
        if len(reply.branches) != len(self._requested_paths):
            raise ProtocolError("the branches do not match the request")
        for path, branch in zip(self._requested_paths, reply.branches, strict=True):
            for leaf in branch.leaves:
                key = Key(self._kind, leaf.namespace, leaf.name)
                object_version = ObjectVersion(leaf.uid, leaf.hash, leaf.version)
                if key in self._expected_keys:
                    self.found[key] = object_version
                else:
                    self._surplus.add(key, object_version)
            if branch.children:
                self._descend(path, branch.children)
        self._path_count += len(reply.branches)
        entries = len(self.found) + len(self._surplus.unreported) + len(self._queued_paths)
        if entries > self._max_entries or self._path_count > _MAX_SCAN_PATHS:
            raise ProtocolError("the store lists more objects than a node may hold")

    def _descend(self, path: str, children: tuple[bytes, ...]) -> None:
        if len(children) != len(DIGITS) or len(path) >= _MAX_DEPTH:
            raise ProtocolError("a branch of the hash tree is malformed")
        for digit, edge_digest in zip(DIGITS, children, strict=True):
            ours = self._expected.under(path + digit)
            if edge_digest == digest(ours):
                self.found.update(ours)
            elif edge_digest:
                self._queued_paths.append(path + digit)
