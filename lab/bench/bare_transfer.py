"""The baseline of a bulk stream: bare MQTT messages of the largest frame's size, from one process to another.

They go through `bus.client` and the broker's TLS and ACL, from a spare replica's identity to a spare node's. A
broker drops what a subscriber cannot take, so the receiver acks now and then.
"""

import asyncio
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from bus.access import BrokerAccess
from bus.address import parse_broker
from bus.client import MqttClient, MqttLogin, OnFrame, connect
from bus.tls import Credentials
from bus.topics import Topics
from cloudcore.kube import api as kube
from cloudcore.trust.authority import load_authority
from cloudcore.trust.certificates import Authority, key_pem
from kubetether.cli import serve
from lab.bench.node_process import serve_calls
from proto.limits import MAX_FRAME_BYTES
from proto.names import cloud_user

_NODE = "bare-receiver"
_REPLICA = cloud_user(31)
_UP, _DOWN = Topics().up(_NODE), Topics().down(_NODE)
_MESSAGES_PER_ACK = 8
_ACKS_IN_FLIGHT = 4


class BareEnd:
    """A process calls either `receive`, or `connect_sender` and then `send`."""

    def __init__(self, broker_url: str, stack: AsyncExitStack) -> None:
        self._address = parse_broker(broker_url)
        self._stack = stack
        self._received = 0
        self._acks = asyncio.Queue[None]()

    async def receive(self, kubeconfig: str) -> None:
        authority, key = await _authority(kubeconfig), ec.generate_private_key(ec.SECP256R1())
        own = Credentials(authority.bundle, authority.issue_node(_NODE, key.public_key()), key_pem(key))
        self._client = await self._connect(_NODE, own, _DOWN, self._on_message)

    async def connect_sender(self, kubeconfig: str) -> None:
        own = (await _authority(kubeconfig)).issue_cloud(_REPLICA)
        self._client = await self._connect(_REPLICA, own, _UP, lambda *_: self._acks.put_nowait(None))

    async def send(self, size_bytes: int) -> float:
        """Sends at least that much, and returns the bytes a second."""
        message, burst_bytes = bytes(MAX_FRAME_BYTES), _MESSAGES_PER_ACK * MAX_FRAME_BYTES
        bursts, started = -(-size_bytes // burst_bytes), time.monotonic()
        for number in range(bursts + _ACKS_IN_FLIGHT):
            if number >= _ACKS_IN_FLIGHT:
                await self._acks.get()
            if number < bursts:
                for _ in range(_MESSAGES_PER_ACK):
                    self._client.send(_DOWN, message)
        return bursts * burst_bytes / (time.monotonic() - started)

    def _on_message(self, _topic: str, _message: bytes) -> None:
        self._received += 1
        if self._received % _MESSAGES_PER_ACK == 0:
            self._client.send(_UP, b"ack")

    async def _connect(self, name: str, own: Credentials, topic: str, on_frame: OnFrame) -> MqttClient:
        login = MqttLogin(name, lambda: own, BrokerAccess())
        return await self._stack.enter_async_context(connect(self._address, login, [topic], on_frame))


async def _authority(kubeconfig: str) -> Authority:
    async with kube.connect(Path(kubeconfig)) as api:
        return await load_authority(api, "kubetether")


async def _run(broker_url: str) -> None:
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        await serve_calls(BareEnd(broker_url, stack), tasks)


def main() -> None:
    serve(_run(sys.argv[2]))
