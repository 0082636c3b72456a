"""One process of a `NodePool`: simulated nodes, or bare MQTT clients, controlled by calls over loopback.

A call is a line of JSON with the name of a method of `NodeHost` and its arguments. Times are `time.monotonic()`,
which processes share.
"""

import asyncio
import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from bus.address import parse_broker
from bus.metrics import LINK_BYTES
from bus.tls import Credentials
from bus.topics import Topics
from bus.uplink import Uplink
from cloudcore.kube import api as kube
from cloudcore.kube.node_changes import apply_defaults
from cloudcore.kube.node_metadata import AUTHORITY_ANNOTATION, EDGE_LABEL, KEY_ANNOTATION, NO_KUBELET_TAINT
from cloudcore.kube.resources import NODES
from cloudcore.templates.template import VERSION_SEPARATOR
from cloudcore.trust.authority import load_authority
from cloudcore.trust.certificates import Authority, key_fingerprint, key_pem
from kubetether.cli import serve
from lab.bench.echoes import AiomqttEchoes, BusEchoes
from lab.bench.simulated import MemoryStore, make_agent
from lab.ports import LOOPBACK
from lab.waiting import eventually
from proto.items import Item, Key
from proto.json_struct import Json
from proto.transport.dialer import SessionEnded, SessionOpened

_JOINS_AT_ONCE = 4
_MAX_CALL_BYTES = 2**24
_CONFIG_MAP = "v1/ConfigMap"


class Counters(msgspec.Struct):
    """Counts since the process started."""

    sessions: int = 0
    bodies: int = 0
    received_bytes: int = 0
    sent_bytes: int = 0


class _Node:
    def __init__(self, name: str, credentials: Credentials, broker_url: str, counters: Counters) -> None:
        self.name = name
        self.credentials = credentials
        self.store = MemoryStore(self._on_put)
        self.uplink = Uplink(name, credentials, [parse_broker(broker_url)], Topics())
        self.uplink.session_opened.add(self._on_session_opened)
        self.uplink.session_ended.add(self._on_session_ended)
        self.longest_absence_seconds = 0.0
        self._ended_at = math.inf
        self._counters = counters

    def has_frame_since(self, moment: float) -> bool:
        session = self.uplink.session
        return session is not None and session.pieces.received_at > moment

    def _on_put(self, _: Item) -> None:
        self._counters.bodies += 1

    def _on_session_ended(self, _: SessionEnded) -> None:
        self._ended_at = min(self._ended_at, time.monotonic())

    def _on_session_opened(self, _: SessionOpened) -> None:
        self._counters.sessions += 1
        absence_seconds, self._ended_at = time.monotonic() - self._ended_at, math.inf
        self.longest_absence_seconds = max(self.longest_absence_seconds, absence_seconds)


class NodeHost:
    def __init__(
        self, folder: Path, broker_url: str, tasks: asyncio.TaskGroup, stack: AsyncExitStack
    ) -> None:
        self._folder = folder
        self._broker_url = broker_url
        self._tasks = tasks
        self._nodes: list[_Node] = []
        self._counters = Counters()
        self._echoes: dict[str, BusEchoes | AiomqttEchoes] = {
            "lean": BusEchoes(broker_url, stack),
            "stock": AiomqttEchoes(broker_url, stack, tasks),
        }

    async def add_nodes(self, names: Sequence[str], kubeconfig: str, labels: dict[str, str]) -> None:
        """Makes the certificate and the Node that a join would, without the join, and starts each node."""
        waiting = iter(names)

        async def add_some(api: kube.Api, authority: Authority) -> None:
            for name in waiting:
                key = ec.generate_private_key(ec.SECP256R1())
                annotations = {
                    KEY_ANNOTATION: key_fingerprint(key.public_key()),
                    AUTHORITY_ANNOTATION: authority.pin,
                }
                await api.create(NODES.path(), node_manifest(name, labels, annotations))
                credentials = Credentials(
                    authority.bundle, authority.issue_node(name, key.public_key()), key_pem(key)
                )
                node = _Node(name, credentials, self._broker_url, self._counters)
                self._nodes.append(node)
                self._tasks.create_task(
                    make_agent(name, node.uplink, self._folder, node.store).run(), name=name
                )

        async with kube.connect(Path(kubeconfig)) as api:
            authority = await load_authority(api, "kubetether")
            await asyncio.gather(*(add_some(api, authority) for _ in range(_JOINS_AT_ONCE)))

    async def counters(self) -> Counters:
        self._counters.received_bytes, self._counters.sent_bytes = LINK_BYTES.received, LINK_BYTES.sent
        return self._counters

    async def take_longest_absence(self) -> float:
        """The longest time from the end of a node's session to its next, since the last call."""
        await self._wait_for_each(lambda node: node.uplink.session is not None)
        longest = max(node.longest_absence_seconds for node in self._nodes)
        for node in self._nodes:
            node.longest_absence_seconds = 0.0
        return longest

    async def wait_stored(self, config_maps: int) -> float:
        return await self._wait_for_each(
            lambda node: node.store.count() == config_maps + 1
        )  # and its own Node

    async def wait_version(self, namespace: str, name: str, version: str, node_name: str | None) -> float:
        """Until every node has that version of a ConfigMap, or only `node_name`. A filled-in copy counts too."""
        key = Key(_CONFIG_MAP, namespace, name)
        nodes = [node for node in self._nodes if node_name in (None, node.name)]
        return await self._wait_for_each(
            lambda node: (node.store.version(key) or "").partition(VERSION_SEPARATOR)[0] == version, nodes
        )

    async def count_lacking(self, namespace: str, name: str, version: str) -> int:
        return sum(node.store.version(Key(_CONFIG_MAP, namespace, name)) != version for node in self._nodes)

    async def wait_connected(self) -> float:
        return await self._wait_for_each(lambda node: node.uplink.link.connected)

    async def wait_disconnected(self) -> float:
        return await self._wait_for_each(lambda node: not node.uplink.link.connected)

    async def wait_for_frame(self, since: float) -> float:
        offset = asyncio.get_running_loop().time() - time.monotonic()
        return await self._wait_for_each(lambda node: node.has_frame_since(since + offset))

    async def reconnect(self) -> None:
        """Every node drops its connection, makes another, and opens a new session over it."""

        async def again(node: _Node) -> None:
            uplink, former = node.uplink, node.uplink.session
            uplink.link.reconnect()
            await asyncio.sleep(0.01)  # the link closes its connection in the loop's next iterations
            await eventually(lambda: uplink.link.connected, "a connection", math.inf, pause_seconds=0.02)
            uplink.use_credentials(node.credentials)
            await eventually(
                lambda: uplink.session not in (None, former), "a session", math.inf, pause_seconds=0.02
            )

        await asyncio.gather(*map(again, self._nodes))

    async def add_echoes(self, client_kind: str, names: Sequence[str], reply_bytes: int) -> None:
        for name in names:
            await self._echoes[client_kind].add(name, bytes(reply_bytes))

    async def call_echoes(self, client_kind: str, names: Sequence[str], size_bytes: int) -> float:
        return await self._echoes[client_kind].call(names, bytes(size_bytes))

    async def _wait_for_each(
        self, condition: Callable[[_Node], bool], nodes: Sequence[_Node] | None = None
    ) -> float:
        started, pending = time.monotonic(), deque(self._nodes if nodes is None else nodes)

        def none_is_pending() -> bool:
            while pending and condition(pending[0]):
                pending.popleft()
            return not pending

        # The pause is half a percent of the time so far: precise enough, and cheap during a long wait.
        pauses = (max((time.monotonic() - started) / 200, 0.001) for _ in itertools.count())
        await eventually(none_is_pending, "every node", math.inf, pause_seconds=pauses)
        return time.monotonic()


def node_manifest(name: str, labels: dict[str, str], annotations: dict[str, str]) -> Json:
    own = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    metadata = {"name": name, "labels": labels | own | {EDGE_LABEL: ""}, "annotations": annotations}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": [NO_KUBELET_TAINT]}}
    apply_defaults(node)
    return node


async def serve_calls(host: object, tasks: asyncio.TaskGroup) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := await reader.readline():
            method, *arguments = msgspec.json.decode(line)
            # As a task of the group, so that a failure ends the process and is in its log.
            result = await tasks.create_task(getattr(host, method)(*arguments), name=method)
            writer.write(msgspec.json.encode(result) + b"\n")

    server = await asyncio.start_server(answer, LOOPBACK, 0, limit=_MAX_CALL_BYTES)
    print(f"listening on port {server.sockets[0].getsockname()[1]}")
    await server.serve_forever()


async def _run(folder: Path, broker_url: str) -> None:
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        await serve_calls(NodeHost(folder, broker_url, tasks, stack), tasks)


def main() -> None:
    serve(_run(Path(sys.argv[1]), sys.argv[2]))
