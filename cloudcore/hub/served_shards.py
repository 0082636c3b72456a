"""The shards whose nodes this replica serves. `cloudcore.ha.shards` decides which those are."""

import time

from kubetether.handlers import Handlers
from proto.names import shard_of_name


class ServedShards:
    def __init__(self) -> None:
        self.current: frozenset[int] = frozenset()
        self.changed = Handlers[()]()
        # Those too that it is about to serve. Their state can be loaded ahead.
        self.expected: frozenset[int] = frozenset()
        self.expected_changed = Handlers[frozenset[int]]()
        self._share: frozenset[int] = frozenset()
        self._since: dict[int, float] = {}

    def update(self, shards: frozenset[int]) -> None:
        self._since = {shard: self._since.get(shard, time.monotonic()) for shard in shards}
        self.current = shards
        self.expect(self._share)
        self.changed.notify()

    def expect(self, shards: frozenset[int]) -> None:
        """Sets the shards that this replica owns, or is acquiring."""
        self._share = shards
        if (expected := shards | self.current) != self.expected:
            self.expected = expected
            self.expected_changed.notify(expected)

    def serves(self, node: str) -> bool:
        """Only the replica that serves a node may send to it, or write its status."""
        return shard_of_name(node) in self.current

    def served_seconds(self, node: str) -> float:
        """For how long this replica has served the node. Raises KeyError if it does not."""
        return time.monotonic() - self._since[shard_of_name(node)]
