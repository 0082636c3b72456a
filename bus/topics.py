"""Which topics a node's frames travel on."""

from typing import NamedTuple

from proto.names import is_node_id, shard_of

DEFAULT_PREFIX = "kubetether"


class Topics(NamedTuple):
    prefix: str = DEFAULT_PREFIX

    def down(self, node_id: str) -> str:
        return f"{self.prefix}/down/{node_id}"

    def up(self, node_id: str) -> str:
        return f"{self.prefix}/up/{shard_of(node_id)}/{node_id}"

    def shard(self, shard: int) -> str:
        """The filter for every node of a shard."""
        return f"{self.prefix}/up/{shard}/+"

    def sender(self, topic: str) -> str | None:
        """The id whose up topic this is, if any."""
        node_id = topic.rpartition("/")[2]
        return node_id if is_node_id(node_id) and topic == self.up(node_id) else None
