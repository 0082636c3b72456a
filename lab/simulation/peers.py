"""Minimal models of `cloudcore.hub` and `edgecore.agent`. A restart creates a new instance.

An end with no capabilities stands for release 0.1.0.
"""

import random
from collections import deque
from collections.abc import Iterable

from cloudcore.desired.node_view import NodeView
from cloudcore.desired.state import DesiredState
from kubetether.backoff import backoff_seconds
from kubetether.handlers import Handlers
from lab.simulation.fakes import CountingCipher, Disk, InvariantViolation
from lab.simulation.streams import SimulatedStreams
from proto.capabilities import CURRENT_TERMS, Capability, Terms, grant
from proto.errors import BadFrame
from proto.items import Key
from proto.messages import (
    PROTOCOL_VERSION,
    Ack,
    Batch,
    Branches,
    Channel,
    Inspect,
    Message,
    Status,
    StreamMessage,
    Summary,
    Welcome,
)
from proto.sync.cloud import CloudSync
from proto.sync.edge import EdgeSync, PendingCommit
from proto.transport.dialer import SessionDialer, SessionEnded, SessionEvent, SessionOpened
from proto.transport.frames import Frame, FrameType, parse
from proto.transport.listener import Authenticated, SessionListener
from proto.transport.pieces import NEVER
from proto.transport.session import Session

NODE = "node"


def _check_released_batch(batch: Batch, has_unacked: bool) -> None:
    if has_unacked or batch.part or batch.abandoned or any(put.transfer for put in batch.puts):
        raise InvariantViolation("a released edge was sent a transfer, or a second batch before its ack")


class SimulatedCloud:
    def __init__(self, desired: DesiredState, rng: random.Random, capabilities: Capability) -> None:
        self.session: Session | None = None
        self.sync: CloudSync | None = None
        self.streams = SimulatedStreams(rng, cloud=True)
        self.statuses: dict[str, bytes] = {}
        self.messages_sent: list[Message] = []
        self.capabilities = capabilities
        self._former: CloudSync | None = None
        self._is_woken = False  # like the hub, it looks for a batch only after a frame or a change
        self.sessions_opened = 0
        self._desired = desired
        self._listener = SessionListener(lambda: CountingCipher(rng.randbytes(8)))
        self._replies: list[bytes] = []
        desired.keys_changed = Handlers()  # drops the handler of the previous instance
        desired.keys_changed.add(self._touch)
        desired.kinds_changed.add(lambda _: self._touch((), ()))

    @property
    def deadline(self) -> float:
        if self.session is None:
            return NEVER
        return min(self.session.pieces.deadline, self.session.silence_deadline, self.streams.deadline)

    def _touch(self, _nodes: object, keys: Iterable[Key]) -> None:
        self._is_woken = True
        for key in keys:
            if self._former:
                self._former.touch(key)

    def receive(self, data: bytes, now: float) -> None:
        frame, self._is_woken = parse(data), True
        if self.session and frame.session == self.session.id:
            for message in self.session.receive(frame, now) if frame.sealed else ():
                self._handle(self.session, message, now)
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
                self.session.use(grant(outcome.hello, self.capabilities))
                self.session.send(Welcome(PROTOCOL_VERSION, *self.session.terms))
                self.streams.on_session(self.session)
                self.sessions_opened += 1
            else:
                self._replies.append(Frame(FrameType.RESET, frame.session).encode())

    def _handle(self, session: Session, message: Message, now: float) -> None:
        if isinstance(message, Summary):
            self.sync = self._former = CloudSync(
                NodeView(self._desired, NODE),
                self._desired.packer,
                message,
                has_transfers=session.terms.has(Capability.TRANSFERS),
                former=self._former,
            )
        elif isinstance(message, Ack | Branches):
            assert self.sync
            self.sync.receive(message)
        elif isinstance(message, Status):
            self.statuses[message.name] = message.data
        elif isinstance(message, StreamMessage):
            self.streams.receive(message, now)

    def poll(self, now: float) -> list[bytes]:
        frames, self._replies = self._replies, []
        if self.session and now >= self.session.silence_deadline:
            self.session = self.sync = None
            self.streams.on_session(None)
        if session := self.session:
            has_room = session.has_room_for_batch(now)
            is_woken, self._is_woken = self._is_woken, False
            if is_woken and self.sync and self.sync.may_have_messages(has_room):
                has_unacked = bool(self.sync.in_flight)
                for message in self.sync.step(wire_bytes=session.batch_bytes(now), link_has_room=has_room):
                    if isinstance(message, Batch) and not session.terms.has(Capability.TRANSFERS):
                        _check_released_batch(message, has_unacked)
                    session.send(message)
                    self.messages_sent.append(message)
            self.streams.step(now)
            frames += session.poll(now)
        return frames


class SimulatedEdge:
    """A commit takes time, and a restart in that time loses it."""

    def __init__(self, disk: Disk, rng: random.Random, offer: Terms = CURRENT_TERMS) -> None:
        self.disk = disk
        self.dialer = SessionDialer(NODE, "simulation", CountingCipher, rng, backoff_seconds, offer)
        self.streams = SimulatedStreams(rng, cloud=False)
        self.statuses: dict[str, bytes] = {}
        self._unsent_statuses: dict[str, None] = {}
        self._rng = rng
        self._events: deque[SessionEvent] = deque()
        self._session: Session | None = None
        self._sync = EdgeSync(disk, disk)
        self._commit: tuple[Batch, PendingCommit] | None = None
        self._commit_at = NEVER

    @property
    def deadline(self) -> float:
        return min(self.dialer.deadline, self._commit_at, self.streams.deadline)

    def set_status(self, name: str, data: bytes) -> None:
        self.statuses[name], self._unsent_statuses[name] = data, None
        if self.dialer.session:
            self.dialer.session.offer(Channel.STATUSES, self._pull_status)

    def _pull_status(self, *_: object) -> Status | None:
        if (name := next(iter(self._unsent_statuses), None)) is None:
            return None
        del self._unsent_statuses[name]
        return Status("v1/Pod", "a", name, "uid", self.statuses[name])

    def poll(self, now: float) -> list[bytes]:
        if self._commit and now >= self._commit_at:
            batch, commit = self._commit
            self.disk.discard(batch.abandoned)
            if batch.part:
                self.disk.write(batch.part)
            self.finish(commit)
            self.disk.discard(commit.finished)
            self._commit, self._commit_at = None, NEVER
        for event in self.dialer.take_events():
            self._receive(event, now)
        while self._events and self._commit is None:
            self._sync_step(self._events.popleft(), now)
        self.streams.step(now)
        return self.dialer.poll(now)

    def _receive(self, event: SessionEvent, now: float) -> None:
        if isinstance(event, StreamMessage):
            self.streams.receive(event, now)
        elif isinstance(event, SessionEnded):
            self.streams.on_session(None)
        else:
            self._events.append(event)
        if isinstance(event, SessionOpened):
            self.streams.on_session(event.session)
            for name, data in list(self.statuses.items()):
                self.set_status(name, data)

    def _sync_step(self, event: SessionEvent, now: float) -> None:
        if isinstance(event, SessionOpened):
            if not event.session.terms.has(Capability.TRANSFERS):
                self.disk.parts.clear()
            self._session, self._sync = event.session, EdgeSync(self.disk, self.disk)
            event.session.send(self._sync.summary("disk"))
        elif isinstance(event, Inspect) and self._session:
            self._session.send(self._sync.inspect(event))
        elif isinstance(event, Batch) and self._session:
            self._commit = event, self.begin(event)
            self._commit_at = now + self._rng.expovariate(10)

    def begin(self, batch: Batch) -> PendingCommit:
        return self._sync.prepare(batch)

    def finish(self, commit: PendingCommit) -> None:
        self.disk.apply(commit.changes)
        self.send_ack(commit.ack)

    def send_ack(self, ack: Ack) -> None:
        assert self._session
        self._session.send(ack)
