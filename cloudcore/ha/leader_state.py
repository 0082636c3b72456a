"""The leader's end of the replica link: sends every follower the planned work, and takes its reports. No I/O."""

import asyncio
from collections.abc import Iterable

from cloudcore.desired.state import DesiredState
from cloudcore.ha.messages import ToFollower, ToLeader
from cloudcore.ha.presence import DevicePresence, Follower
from cloudcore.ha.work_replication import WorkPublisher


class LeaderState:
    def __init__(self, presence: DevicePresence, planned_work: DesiredState) -> None:
        self.presence = presence
        self.followers: set[Follower] = set()
        self.due = asyncio.Event()  # `flush` may have something
        self._publisher = WorkPublisher(planned_work)

    def on_keys(self, nodes: Iterable[str], _keys: object) -> None:
        self._publisher.mark(nodes)
        self.due.set()

    def on_kinds(self, _nodes: Iterable[str]) -> None:
        self.due.set()

    def join(self, follower: Follower) -> None:
        self.flush()
        self.followers.add(follower)
        follower.send(ToFollower(self._publisher.snapshot()))

    def leave(self, follower: Follower) -> None:
        self.followers.remove(follower)
        self.presence.leave(follower)

    def receive(self, follower: Follower, message: ToLeader) -> None:
        self.presence.receive(follower, message)
        if message.question:
            self.flush()
            follower.send(ToFollower(answer=message.question))

    def flush(self) -> None:
        self.due.clear()
        if work := self._publisher.changes():
            for follower in self.followers:
                follower.send(ToFollower(work))
