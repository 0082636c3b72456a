"""What this replica knows of the device behind each edge node that it serves. Only the hub changes it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from cloudcore.hub.rations import NodeRations
from kubetether.handlers import Handlers
from proto.capabilities import Capability, Terms
from proto.items import Key
from proto.messages import Health, KubeletHealth, Message
from proto.sync.cloud import CloudSync


@dataclass(slots=True)
class Device:
    """Exists from a node's first session with this process, until its Node is deleted or its shard moves."""

    sync: CloudSync | None = None  # outlives its session, as the last known content of the device's store
    connected: bool = False
    store_id: str = ""  # empty until the latest session has sent it
    # Belongs to one session, and does nothing once that has ended.
    send: Callable[[Message], None] = lambda _: None
    heard_at: float = field(default_factory=time.time)
    agent: str = ""
    terms: Terms = field(default_factory=Terms)  # of its latest session
    certificate_expires: int | None = None
    health: Health | None = None
    clock_skew_seconds: float = 0.0
    authority: str = ""  # the pin of the current CA, once the node has shown a certificate from it
    instances: list[bytes] = field(default_factory=list)  # of the processes that had a session, latest last
    duplicate_until: float = 0.0  # how long DuplicateIdentity stays true, on the monotonic clock
    rations: NodeRations = field(default_factory=NodeRations)


class DeviceRegistry:
    """The first argument of each handler is the node's name."""

    def __init__(self) -> None:
        self.by_name: dict[str, Device] = {}
        self.changed = Handlers[str]()  # it connected or disconnected, or its health changed
        self.removed = Handlers[str]()  # this replica no longer serves it, and has ended its session
        self.stored = Handlers[str, Iterable[Key]]()  # its store's content became known or changed, for these
        self.acked = Handlers[str, Iterable[Key]]()  # it acked a batch that delivered these keys
        self.failed = Handlers[str, str]()  # this is its latest error, for `cloudcore status`

    def is_connected(self, name: str) -> bool:
        return (device := self.by_name.get(name)) is not None and device.connected

    def has_capability(self, capability: Capability, name: str) -> bool:
        """In its latest session with this replica. It is known before that session is sent any object."""
        return (device := self.by_name.get(name)) is not None and device.terms.has(capability)

    def has_live_kubelet(self, name: str) -> bool:
        device = self.by_name.get(name)
        return bool(
            device and device.connected and device.health and device.health.kubelet == KubeletHealth.ALIVE
        )

    def sync_of(self, name: str) -> CloudSync | None:
        return device.sync if (device := self.by_name.get(name)) else None
