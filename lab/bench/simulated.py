"""A simulated node: edgecore's own join, uplink and agent on a real broker, with memory for its store."""

import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

from bus.address import parse_broker
from bus.topics import Topics
from bus.uplink import Uplink
from edgecore.agent import Agent
from edgecore.enrol import enrol
from proto.changes import Changes
from proto.items import Item, Key, KindInfo, Stamp


class MemoryStore:
    """Implements edgecore.agent.Storage, and tells `on_put` of each item that it has stored."""

    def __init__(self, on_put: Callable[[Item], None]) -> None:
        self.id = secrets.token_hex(16)
        self.on_corrupt: Callable[[], None] = lambda: None
        self._on_put = on_put
        self._kinds: dict[str, KindInfo] = {}
        self._items: dict[Key, Item] = {}

    def kinds(self) -> Iterable[KindInfo]:
        return self._kinds.values()

    def stamps(self, kind: str) -> Iterable[tuple[Key, Stamp]]:
        return [(key, item.stamp) for key, item in self._items.items() if key.kind == kind]

    def body(self, key: Key) -> bytes | None:
        return item.body if (item := self._items.get(key)) else None

    async def commit(self, changes: Changes) -> None:
        self._kinds.update((info.kind, info) for info in changes.kinds)
        for key, uid in changes.removals:
            if key in self._items and self._items[key].stamp.uid == uid:
                del self._items[key]
        for item in changes.puts:
            self._items[item.key] = item
            self._on_put(item)

    async def recover(self) -> None:
        self._kinds.clear()
        self._items.clear()

    def check(self) -> None:
        """Memory has no file to lose."""


async def join_node(name: str, cloud_url: str, token: str, folder: Path, store: MemoryStore) -> Agent:
    """Joins as a device does. The caller runs the agent."""
    identity = await enrol(cloud_url, token, name, folder / name)
    brokers = [parse_broker(url) for url in identity.brokers]
    return Agent(Uplink(name, identity.credentials, brokers, Topics(identity.topic_prefix)), store)
