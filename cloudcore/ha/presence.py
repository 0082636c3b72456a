"""The leader's view of whether each device is connected, whichever replica serves it. No I/O.

A node with no entry is not known to be offline: its shard may be changing owner, or its replica's link may be
down. It counts as unseen until its shard has been served for long enough, or has had no owner for too long.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from cloudcore.desired.nodes import NodeCache
from cloudcore.ha.messages import Presence, RevisionReport, ToFollower, ToLeader
from kubetether.handlers import Handlers
from proto.messages import Report
from proto.names import SHARDS, shard_of_name

_RETURN_SECONDS = 10.0  # for the nodes to find a replica that has just taken their shard
_TAKEOVER_SECONDS = 30.0  # for the Leases of a dead replica to expire, and another replica to take its shards


class DeviceEntry(NamedTuple):
    connected: bool
    store_id: str  # empty until its latest session has named it
    first_seen_at: float  # through this follower, on the leader's monotonic clock
    revisions: Mapping[str, RevisionReport] = MappingProxyType({})
    images_over_link: bool = False


@dataclass(eq=False)
class Follower:
    """The leader's record of one replica, for as long as one connection lasts."""

    send: Callable[[ToFollower], None]
    shards: frozenset[int] = frozenset()
    nodes: dict[str, DeviceEntry] = field(default_factory=dict)


class DevicePresence:
    def __init__(self, nodes: NodeCache) -> None:
        self._nodes = nodes
        self.devices: dict[str, DeviceEntry] = {}
        self.changed = Handlers[str]()  # this node's entry changed, or it is no longer unseen
        self.reported = Handlers[str, Report]()
        # By shard, latest last. During a handover there can be two.
        self._owners: list[list[Follower]] = [[] for _ in range(SHARDS)]
        self._unseen_until = dict.fromkeys(range(SHARDS), math.inf)

    def is_connected(self, name: str) -> bool:
        return (device := self.devices.get(name)) is not None and device.connected

    def pulls_over_link(self, name: str) -> bool:
        return (device := self.devices.get(name)) is not None and device.images_over_link

    def is_unseen(self, name: str) -> bool:
        return name not in self.devices and shard_of_name(name) in self._unseen_until

    def note_error(self, name: str, error: str) -> None:
        """Makes this the node's last error, through the replica that serves it."""
        for follower in self._owners[shard_of_name(name)][-1:]:
            follower.send(ToFollower(errors=[(name, error)]))

    def probe(self, name: str) -> None:
        for follower in self._owners[shard_of_name(name)][-1:]:
            follower.send(ToFollower(probes=[name]))

    def open(self) -> None:
        """Followers can connect from now on, so the time in which their nodes are unseen starts to run."""
        self._unseen_until = dict.fromkeys(range(SHARDS), time.monotonic() + _TAKEOVER_SECONDS)

    def tick(self) -> None:
        now = time.monotonic()
        if over := {shard for shard, until in self._unseen_until.items() if until <= now}:
            for shard in over:
                del self._unseen_until[shard]
            for name in [
                name for name in self._nodes.edges if name not in self.devices and shard_of_name(name) in over
            ]:
                self.changed.notify(name)

    def receive(self, follower: Follower, message: ToLeader) -> None:
        names = set(message.nodes)
        for name, presence in message.nodes.items():
            self._store_presence(follower, name, presence)
        if message.shards is not None:
            names.update(self._move(follower, message.shards))
        for name in names:
            self._update_device(name)
        for name, report in message.reports:
            self.reported.notify(name, report)

    def leave(self, follower: Follower) -> None:
        self.receive(follower, ToLeader(shards=frozenset(), nodes=dict.fromkeys(follower.nodes)))

    @staticmethod
    def _store_presence(follower: Follower, name: str, presence: Presence | None) -> None:
        before = follower.nodes.pop(name, None)
        if presence:
            first_seen_at = before.first_seen_at if before else time.monotonic()
            follower.nodes[name] = DeviceEntry(
                presence.connected,
                presence.store_id,
                first_seen_at,
                presence.revisions,
                presence.images_over_link,
            )

    def _move(self, follower: Follower, shards: frozenset[int]) -> Iterable[str]:
        """Records the follower's shards. Returns the nodes whose entries may have changed."""
        shards = shards.intersection(range(SHARDS))
        moved, follower.shards = follower.shards ^ shards, shards
        for shard in moved:
            owners = self._owners[shard]
            (owners.append if shard in shards else owners.remove)(follower)
            wait_seconds = _RETURN_SECONDS if owners else _TAKEOVER_SECONDS
            self._unseen_until[shard] = time.monotonic() + wait_seconds
        return [name for name in {*self.devices, *follower.nodes} if shard_of_name(name) in moved]

    def _update_device(self, name: str) -> None:
        views = [follower.nodes.get(name) for follower in reversed(self._owners[shard_of_name(name)])]
        seen = next((view for view in views if view and view.connected), views[0] if views else None)
        if seen != self.devices.get(name):
            if seen:
                self.devices[name] = seen
            else:
                del self.devices[name]
            self.changed.notify(name)
