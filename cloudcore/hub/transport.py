"""Carries frames over MQTT, to and from the nodes of the shards that this replica serves."""

import asyncio
import logging
from collections.abc import Callable

from bus.client import MqttLogin
from bus.link import BrokerLink
from bus.metrics import DROPPED_FRAMES
from cloudcore.desired.nodes import NodeCache
from cloudcore.hub.publish_limiter import PublishLimiter
from cloudcore.hub.traffic import TrafficMeter
from cloudcore.settings import Settings
from cloudcore.trust.keyring import Keyring
from kubetether.handlers import report_failure
from kubetether.logs import WarnOnce, printable
from proto.errors import BadFrame
from proto.names import node_id, shard_of
from proto.transport.frames import NO_SESSION, Frame, FrameType, parse

log = logging.getLogger(__name__)

_SILENT_SECONDS = 6.0


class BrokerTransport:
    def __init__(
        self,
        nodes: NodeCache,
        traffic: TrafficMeter,
        keyring: Keyring,
        settings: Settings,
        lease_valid: Callable[[], bool],
    ) -> None:
        login = MqttLogin(keyring.user, lambda: keyring.credentials, settings.broker_access)
        self.link = BrokerLink(settings.brokers, login, [], self._receive, self._on_connect)
        # With a limiter, a sender waits for its turn before it makes any frame but a reset or an alert.
        self.limiter: PublishLimiter | None = None
        self.publish: Callable[[str, bytes], object] = self._send
        if settings.max_publish_rate:
            self.limiter = PublishLimiter(settings.max_publish_rate, self._send)
            self.publish = self.limiter.publish
            self.link.before_probe = self.limiter.reserve
        self.shards: frozenset[int] = frozenset()
        self.connected_at = 0.0
        self._nodes = nodes
        self._traffic = traffic
        self._keyring = keyring
        self._topics = settings.topics
        self._lease_valid = lease_valid
        self._failures = WarnOnce(log)
        self._on_frame: Callable[[str, Frame], None] = lambda sender, frame: None
        self._announced: frozenset[int] = frozenset()  # the shards that this connection has been announced to
        self._shards_changed = asyncio.Event()
        self._diagnosis_due = asyncio.Event()

    @property
    def problem(self) -> str | None:
        return self.link.problem or (None if self._announced == self.shards else "subscribing to the shards")

    async def run(
        self,
        on_frame: Callable[[str, Frame], None],
        on_stop: Callable[[], None],
        has_sessions: Callable[[], bool],
    ) -> None:
        """`on_frame` gets the sender's node id, and may raise BadFrame."""
        self._on_frame = on_frame
        self.link.login = self.link.login._replace(client_id=self._keyring.user)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_shards(), name="subscriptions")
            tasks.create_task(self.link.run(on_stop), name="broker")
            tasks.create_task(self._diagnose_silence(has_sessions), name="diagnosis")
            if self.limiter:
                tasks.create_task(self.limiter.run(), name="publish limiter")

    def serve(self, shards: frozenset[int]) -> None:
        if not self.shards:
            self._diagnosis_due.set()
        self.shards = shards
        self._announced &= shards
        self._shards_changed.set()

    def _send(self, to_id: str, frame: bytes) -> bool:
        if not (self.link.connected and self._lease_valid() and shard_of(to_id) in self.shards):
            return False
        topic = self._topics.down(to_id)
        self.link.send(topic, frame)
        self._meter(to_id, topic, frame, down=True)
        return True

    def _receive(self, topic: str, data: bytes) -> None:
        try:
            sender = self._topics.sender(topic)
            if sender is None:
                raise BadFrame("wrong-topic" if topic else "retained")
            if shard_of(sender) in self.shards:  # otherwise it was in transit when we unsubscribed
                self._meter(sender, topic, data, down=False)
                self._on_frame(sender, parse(data))
        except BadFrame as error:
            DROPPED_FRAMES.labels(error.cause).inc()
        except Exception as error:  # it would end the broker connection that all nodes share
            report_failure(self._failures, f"a frame on {printable(topic)}", error)

    def _meter(self, known_id: str, topic: str, frame: bytes, *, down: bool) -> None:
        if known_id in self._nodes.names_by_id:
            self._traffic.account(known_id).on_frame(len(topic), frame, down=down)

    def _on_connect(self) -> None:
        self.connected_at = asyncio.get_running_loop().time()
        self._diagnosis_due.set()
        self._announced = frozenset()
        self._shards_changed.set()

    async def _follow_shards(self) -> None:
        """Subscribes to new shards, and then announces this replica to their nodes, which may be backing off."""
        announcement = Frame(FrameType.RESET, NO_SESSION).encode()
        while await self._shards_changed.wait():
            self._shards_changed.clear()
            shards = self.shards
            if await self.link.set_subscriptions([self._topics.shard(shard) for shard in sorted(shards)]):
                gained = (shards & self.shards) - self._announced
                self._announced |= gained
                for name in self._nodes.edges_in(gained):
                    self.publish(node_id(name), announcement)

    async def _diagnose_silence(self, has_sessions: Callable[[], bool]) -> None:
        """A broker's ACL drops messages without an error, so test it when a connection brings no session."""
        while await self._diagnosis_due.wait():
            await asyncio.sleep(_SILENT_SECONDS)
            if self.shards and not has_sessions():
                shard = shard_of("0") if shard_of("0") in self.shards else min(self.shards)
                if not await self.link.diagnose(self._topics.down("0"), self._topics.shard(shard)):
                    await self.link.leave_mqtt5()
            self._diagnosis_due.clear()
