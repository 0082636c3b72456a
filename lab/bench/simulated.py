"""A simulated node: edgecore's own join, uplink, agent and workers on a real broker, with memory for a store."""

import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

from bus.address import parse_broker
from bus.topics import Topics
from bus.uplink import Uplink
from edgecore.identity.join import enroll
from edgecore.images.backend import StoredImage
from edgecore.images.prepull import PrePuller
from edgecore.store.transfer_files import TransferFiles
from edgecore.tasks.worker import task_workers
from edgecore.wiring import Agent
from kubetether.handlers import Handlers
from proto.items import Item, Key, KindInfo, ObjectVersion
from proto.messages import Batch, Inspect
from proto.sync.changes import Changes
from proto.work.image_names import ImageReference
from proto.work.prepull import RegistryLogin


class MemoryStore:
    """Implements edgecore.store.interface.Storage, and calls `on_put` for each item that it has stored."""

    def __init__(self, on_put: Callable[[Item], None] = lambda _: None) -> None:
        self.id = secrets.token_hex(16)
        self.found_corrupt = Handlers[()]()
        self.object_withheld = Handlers[()]()
        self._on_put = on_put
        self._kinds: dict[str, KindInfo] = {}
        self._items: dict[Key, Item] = {}
        self._reports: dict[Key, bytes] = {}

    def is_loaded(self, kind: str) -> bool:
        return True

    def is_read_only(self) -> bool:
        return False

    def kinds(self) -> Iterable[KindInfo]:
        return self._kinds.values()

    def object_versions(self, kind: str) -> Iterable[tuple[Key, ObjectVersion]]:
        return [(key, item.object_version) for key, item in self._items.items() if key.kind == kind]

    def body(self, key: Key) -> bytes | None:
        return item.body if (item := self._items.get(key)) else None

    def report(self, key: Key) -> bytes | None:
        return self._reports.get(key)

    def count(self) -> int:
        return len(self._items)

    def version(self, key: Key) -> str | None:
        return item.object_version.version if (item := self._items.get(key)) else None

    async def commit(self, changes: Changes) -> None:
        self._kinds.update((info.kind, info) for info in changes.kinds)
        for key, uid in changes.removals:
            if key in self._items and self._items[key].object_version.uid == uid:
                del self._items[key]
                self._reports.pop(key, None)
        for item in changes.puts:
            self._items[item.key] = item
            self._on_put(item)
        self._reports.update((key, report) for key, report in changes.reports if key in self._items)

    async def recover(self) -> None:
        self._kinds.clear()
        self._items.clear()
        self._reports.clear()

    def check(self) -> None:
        """Memory has no file to lose."""


class MemoryBackend:
    """Implements edgecore.images.backend.ImageBackend. A pull only records the image's name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: set[str] = set()

    async def name(self) -> str:
        return "a simulated node's memory"

    async def folder(self) -> Path:
        return self._folder

    async def has(self, reference: ImageReference) -> bool:
        return str(reference) in self._names

    async def pull(self, reference: ImageReference, login: RegistryLogin | None) -> None:
        self._names.add(str(reference))

    async def images(self) -> list[StoredImage]:
        return [StoredImage(name, "", 0) for name in self._names]

    async def remove(self, reference: ImageReference) -> None:
        self._names.discard(str(reference))


async def join_node(name: str, cloud_url: str, token: str, folder: Path, store: MemoryStore) -> Agent:
    """Joins as a device does. The caller runs the agent."""
    identity = await enroll(cloud_url, token, name, folder / name)
    brokers = [parse_broker(url) for url in identity.brokers]
    uplink = Uplink(name, identity.credentials, brokers, Topics(identity.topic_prefix))
    return make_agent(name, uplink, folder, store)


def make_agent(name: str, uplink: Uplink, folder: Path, store: MemoryStore) -> Agent:
    backend = MemoryBackend(folder)
    pulls = PrePuller(lambda: backend, max_used_percent=100).workers()
    workers = pulls | task_workers(folder / name, store, name, allowed=True)
    agent = Agent(uplink, store, TransferFiles(folder / name), workers)
    uplink.router.route(Inspect, agent.syncer.on_sync_message)
    uplink.router.route(Batch, agent.syncer.on_sync_message)
    return agent
