"""Minimal models of `cloudcore.hub` and `edgecore.agent`. A restart creates a new instance."""

import random
from collections import deque
from collections.abc import Iterable

from cloudcore.desired.state import DesiredState, NodeView
from kubetether.backoff import backoff_seconds
from kubetether.handlers import Handlers
from lab.simulation.fakes import CountingCipher, Disk
from proto.errors import BadFrame
from proto.items import Key
from proto.messages import PROTOCOL_VERSION, Ack, Batch, Branches, Inspect, Summary, Welcome
from proto.sync.cloud import CloudSync
from proto.sync.edge import EdgeSync, PendingCommit
from proto.transport.dialer import SessionDialer, SessionEvent, SessionOpened
from proto.transport.frames import Frame, FrameType, parse
from proto.transport.listener import Authenticated, SessionListener
from proto.transport.session import Session
from proto.transport.stream import NEVER

NODE = "node"


class SimulatedCloud:
    def __init__(self, desired: DesiredState, rng: random.Random) -> None:
        self.session: Session | None = None
        self.sync: CloudSync | None = None
        self.sessions_opened = 0
        self._desired = desired
        self._listener = SessionListener(lambda: CountingCipher(rng.randbytes(8)))
        self._replies: list[bytes] = []
        desired.keys_changed = Handlers()  # drops the handler of the previous instance
        desired.keys_changed.add(self._touch)

    @property
    def deadline(self) -> float:
        return min(self.session.stream.deadline, self.session.silence_deadline) if self.session else NEVER

    def _touch(self, _nodes: object, keys: Iterable[Key]) -> None:
        for key in keys:
            if self.sync:
                self.sync.touch(key)

    def receive(self, data: bytes, now: float) -> None:
        frame = parse(data)
        if self.session and frame.session == self.session.id:
            for message in self.session.receive(frame, now) if frame.sealed else ():
                if isinstance(message, Summary):
                    self.sync = CloudSync(NodeView(self._desired, NODE), self._desired.packer, message)
                elif isinstance(message, Ack | Branches):
                    assert self.sync
                    self.sync.receive(message)
        elif frame.type is FrameType.HELLO:
            self._listener.expire(now)
            self._replies.append(self._listener.hello(NODE, frame, now))
        elif frame.type is FrameType.FINISH or frame.sealed:
            try:
                outcome = None if frame.sealed else self._listener.finish(NODE, frame, now)
            except BadFrame:
                outcome = None
            if isinstance(outcome, Authenticated):
                self.session, self.sync = outcome.session, None
                self.session.send(Welcome(PROTOCOL_VERSION))
                self.sessions_opened += 1
            else:
                self._replies.append(Frame(FrameType.RESET, frame.session).encode())

    def poll(self, now: float) -> list[bytes]:
        frames, self._replies = self._replies, []
        if self.session and now >= self.session.silence_deadline:
            self.session = self.sync = None
        if self.session:
            for message in self.sync.step() if self.sync and self.sync.may_have_messages() else ():
                self.session.send(message)
            frames += self.session.poll(now)
        return frames


class SimulatedEdge:
    """A commit takes time, and a restart in that time loses it."""

    def __init__(self, disk: Disk, rng: random.Random) -> None:
        self.disk = disk
        self.dialer = SessionDialer(NODE, "simulation", CountingCipher, rng, backoff_seconds)
        self._rng = rng
        self._events: deque[SessionEvent] = deque()
        self._session: Session | None = None
        self._sync = EdgeSync(disk)
        self._commit: PendingCommit | None = None
        self._commit_at = NEVER

    @property
    def deadline(self) -> float:
        return min(self.dialer.deadline, self._commit_at)

    def poll(self, now: float) -> list[bytes]:
        if self._commit and now >= self._commit_at:
            self.finish(self._commit)
            self._commit, self._commit_at = None, NEVER
        self._events += self.dialer.take_events()
        while self._events and self._commit is None:
            event = self._events.popleft()
            if isinstance(event, SessionOpened):
                self._session, self._sync = event.session, EdgeSync(self.disk)
                event.session.send(self._sync.summary("disk"))
            elif isinstance(event, Inspect) and self._session:
                self._session.send(self._sync.inspect(event))
            elif isinstance(event, Batch):
                self._commit = self.begin(event)
                self._commit_at = now + self._rng.expovariate(10)
        return self.dialer.poll(now)

    def begin(self, batch: Batch) -> PendingCommit:
        return self._sync.prepare(batch)

    def finish(self, commit: PendingCommit) -> None:
        self.disk.apply(commit.changes)
        self.send_ack(commit.ack)

    def send_ack(self, ack: Ack) -> None:
        assert self._session
        self._session.send(ack)
