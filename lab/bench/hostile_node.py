"""A node that joins as any device does, and then sends the worst that it can, in a process of its own.

It ignores Close messages, back-offs and limits. Each attack is made under a new name, so that it starts with
full rations. It is controlled as a `NodeHost` is.
"""

import asyncio
import itertools
import os
import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from bus.access import BrokerAccess
from bus.address import parse_broker
from bus.client import MqttLogin
from bus.link import BrokerLink
from bus.tls import TlsCipher, session_context
from bus.topics import Topics
from edgecore.identity.files import Identity
from edgecore.identity.join import enroll
from kubetether.cli import serve
from kubetether.waiting import wait_at_most
from lab.bench import hostile_payloads as payloads
from lab.bench.node_process import serve_calls
from lab.waiting import eventually
from proto.codec import encode
from proto.errors import BadFrame, ProtocolError
from proto.items import Item
from proto.limits import MAX_FRAME_BYTES, MAX_PATHS
from proto.messages import (
    Ack,
    Batch,
    Branches,
    Close,
    Health,
    Hello,
    Inspect,
    KubeletHealth,
    Message,
    Report,
    Status,
    Summary,
)
from proto.names import node_id
from proto.sync.packing import unpack
from proto.sync.status_overlay import NODE
from proto.transport.frames import NO_SESSION, Frame, FrameType, parse
from proto.transport.session import Session
from proto.work.prepull import PULL_KIND
from proto.work.runs import RUN_KIND

# No replica can refuse to read what its broker passes on, so raw frames are sent at the speed of a good link.
RAW_FRAMES_PER_SECOND = 1000
_RAW_TICK_SECONDS = 0.01
_RETRY_SECONDS = 0.05
_WELCOME_SECONDS = 5.0
_NICENESS = 10
_EMPTY_STORE = encode(Summary("store", ()))
_CHILDREN = msgspec.Raw(msgspec.msgpack.encode([b"differs"] * 16))


class HostileLink:
    """One node's connection. `sent` counts its frames and bytes."""

    def __init__(self, identity: Identity, sent: Counter[str]) -> None:
        own_id, topics = node_id(identity.node), Topics(identity.topic_prefix)
        login = MqttLogin(own_id, lambda: identity.credentials, BrokerAccess())
        brokers = [parse_broker(url) for url in identity.brokers]
        self.broker = BrokerLink(brokers, login, [topics.down(own_id)], self._receive, lambda: None)
        self.session: Session | None = None
        self.stored: dict[str, Item] = {}  # the latest of each kind
        self.on_inspect: Callable[[Inspect], None] = lambda _: None
        self.acks_batches = True
        self.heeds_close = True
        self._node = identity.node
        self._context = session_context(identity.credentials, cloud=False)
        self._topic = topics.up(own_id)
        self._sent = sent
        self._accept: Frame | None = None
        self._heard = asyncio.Event()

    def publish(self, frame: bytes) -> None:
        self._sent.update(frames=1, bytes=len(frame))
        self.broker.send(self._topic, frame)

    async def connect(self, *first: bytes) -> None:
        """Opens a session and sends the messages. Unless it `heeds_close`, it waits for no Welcome."""
        session_id, cipher, key = os.urandom(8), TlsCipher(self._context), os.urandom(32)
        hello = Frame(FrameType.HELLO, session_id, cipher.handshake(b"")).encode()
        while not (self._accept and self._accept.session == session_id):
            self.publish(hello)
            await asyncio.sleep(_RETRY_SECONDS)
        flight = cipher.handshake(self._accept.payload)
        flight += cipher.encrypt(encode(Hello(1, key, self._node, os.urandom(8).hex(), os.urandom(8))))
        self.publish(Frame(FrameType.FINISH, session_id, flight).encode())
        self.session = Session(session_id, cipher, key, asyncio.get_running_loop().time(), cloud=False)
        self._heard.clear()
        if self.heeds_close:
            await wait_at_most(self._heard, _WELCOME_SECONDS)
        await self.send(first)

    async def send(self, messages: Iterable[bytes]) -> None:
        """Returns once cloudcore has acked them, or the session has ended."""
        self.queue(messages)
        while self.session and not self.session.all_acked:
            self._heard.clear()
            if not await wait_at_most(self._heard, _RETRY_SECONDS):
                self.probe()

    def queue(self, messages: Iterable[bytes]) -> None:
        if self.session:
            for data in messages:
                self.session.send_encoded(0, data)
            self._flush()

    def probe(self) -> None:
        if self.session:
            self.session.pieces.probe(asyncio.get_running_loop().time())
            self._flush()

    def _flush(self) -> None:
        for frame in self.session.poll(asyncio.get_running_loop().time()) if self.session else ():
            self.publish(frame)

    def _receive(self, _topic: str, data: bytes) -> None:
        with suppress(BadFrame, ProtocolError):
            frame = parse(data)
            if frame.type is FrameType.ACCEPT:
                self._accept = frame
            elif self.session and frame.session == self.session.id:
                if frame.sealed:
                    for message in self.session.receive(frame, asyncio.get_running_loop().time()):
                        self._handle(message)
                    self._flush()
                else:
                    self.session = None
                self._heard.set()

    def _handle(self, message: Message) -> None:
        if isinstance(message, Close) and self.heeds_close:
            self.session = None
        elif isinstance(message, Inspect):
            self.on_inspect(message)
        elif isinstance(message, Batch):
            self.stored |= {put.kind: unpack(put, None) for put in message.puts if not put.base}
            if self.acks_batches:
                self.queue([encode(Ack(message.number))])


class HostileNode:
    def __init__(self, folder: Path, tasks: asyncio.TaskGroup) -> None:
        self._folder = folder
        self._tasks = tasks
        self._running: list[asyncio.Task[None]] = []
        self._sent: Counter[str] = Counter()
        self._large, self._small = payloads.large_messages(), payloads.small_messages()
        self._statuses, self._calls = payloads.status_bombs(), payloads.call_bombs()
        self._reports = {RUN_KIND: payloads.run_report_bombs(), PULL_KIND: payloads.pull_report_bombs()}
        self._many_kinds = payloads.summary_of_many_kinds()
        self._short_leaves = list(payloads.leaves(25_000, 16))
        self._long_leaves = list(payloads.leaves(20 * MAX_PATHS, 400))

    async def join(self, name: str, cloud_url: str, token: str) -> None:
        self._link = HostileLink(await enroll(cloud_url, token, name, self._folder / name), self._sent)
        self._running.append(self._tasks.create_task(self._link.broker.run(lambda: None)))
        await eventually(lambda: self._link.broker.connected, "the broker")

    async def fetch_work(self) -> None:
        """Waits until the node holds its own Node, and work of both kinds to report on."""
        await self._link.connect(encode(Health(kubelet=KubeletHealth.ALIVE)), _EMPTY_STORE)
        await eventually(lambda: {NODE, *self._reports} <= self._link.stored.keys(), "the work", 120)

    async def start(self, attack: str) -> None:
        self._sent.clear()
        self._running.append(self._tasks.create_task(ATTACKS[attack](self)))

    async def stop(self) -> Counter[str]:
        for task in self._running:
            task.cancel()
        await asyncio.wait(self._running)
        self._running.clear()
        return self._sent

    async def _repeat(self, rounds: Iterable[list[bytes]]) -> None:
        for messages in itertools.cycle(rounds):
            if self._link.session is None:
                await self._link.connect()
            await self._link.send(messages)

    async def large_messages(self) -> None:
        await self._repeat([data] for data in self._large)

    async def invalid_messages(self) -> None:
        await self._repeat([data] for data in reversed(self._large))

    async def many_messages(self) -> None:
        await self._repeat([self._small])

    async def status_bombs(self) -> None:
        node = self._link.stored[NODE]
        await self._repeat(
            [encode(Status(*node.key, node.object_version.uid, one))] for one in self._statuses
        )

    async def call_bombs(self) -> None:
        await self._repeat([self._calls * 4])

    async def report_bombs(self) -> None:
        pairs = itertools.zip_longest(
            *(
                [encode(Report(kind, self._link.stored[kind].key.name, body)) for body in bodies]
                for kind, bodies in self._reports.items()
            )
        )
        await self._repeat([data] for pair in pairs for data in pair if data)

    async def endless_scan(self) -> None:
        await self._scan(self._short_leaves)

    async def scan_without_acks(self) -> None:
        """The objects have long names, and are never deleted."""
        self._link.acks_batches = False
        await self._scan(self._long_leaves, session_seconds=1)

    async def _scan(self, leaves: list[msgspec.Raw], session_seconds: float = 60) -> None:
        endless = itertools.cycle(leaves)

        def answer(request: Inspect) -> None:
            branches = [(_CHILDREN if len(path) < 16 else (), next(endless)) for path in request.paths]
            self._link.queue(
                [msgspec.msgpack.encode((Branches.__struct_config__.tag, request.kind, branches))]
            )

        self._link.on_inspect = answer
        for _ in itertools.count():
            await self._link.connect(self._many_kinds)
            for _ in range(int(session_seconds / _RETRY_SECONDS)):
                if self._link.session:
                    await asyncio.sleep(_RETRY_SECONDS)
                    self._link.probe()

    async def reconnects(self) -> None:
        for _ in itertools.count():
            await self._link.connect(encode(Health("failing")), _EMPTY_STORE, encode(Close("resync")))

    async def raw_frames(self) -> None:
        """Probes that must be answered, forgeries in its session, and frames of no session."""
        link = self._link
        await link.connect(_EMPTY_STORE)
        session_id = link.session.id if link.session else NO_SESSION
        junk = [
            *(Frame(kind, os.urandom(8), os.urandom(200)).encode() for kind in FrameType),
            Frame(FrameType.RESET, NO_SESSION).encode(),
            Frame(FrameType.SEALED, session_id, bytes(100)).encode(),
        ] * 5 + [Frame(FrameType.SEALED, session_id, bytes(MAX_FRAME_BYTES - 10)).encode()]
        frames = itertools.cycle(junk)
        for _ in itertools.count():
            for _ in range(int(RAW_FRAMES_PER_SECOND * _RAW_TICK_SECONDS / 2)):
                link.publish(next(frames))
                link.probe()
            await asyncio.sleep(_RAW_TICK_SECONDS)

    async def after_deletion(self) -> None:
        """Its certificate is still valid. It opens a session five times a second, and sends at once."""
        self._link.heeds_close = False
        for _ in itertools.count():
            await self._link.connect()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    await self._link.send(self._large[:1] * 8)


ATTACKS: dict[str, Callable[[HostileNode], Coroutine[None, None, None]]] = {
    "large messages": HostileNode.large_messages,
    "invalid messages": HostileNode.invalid_messages,
    "many messages": HostileNode.many_messages,
    "status bombs": HostileNode.status_bombs,
    "call bombs": HostileNode.call_bombs,
    "report bombs": HostileNode.report_bombs,
    "an endless scan": HostileNode.endless_scan,
    "a scan without acks": HostileNode.scan_without_acks,
    "reconnects": HostileNode.reconnects,
    "raw frames": HostileNode.raw_frames,
    "sessions after deletion": HostileNode.after_deletion,
}


async def _run(folder: Path) -> None:
    async with asyncio.TaskGroup() as tasks:
        node = HostileNode(folder, tasks)
        os.nice(_NICENESS)  # a real device would not share the replica's cores
        await serve_calls(node, tasks)


def main() -> None:
    serve(_run(Path(sys.argv[1])))
