"""A broker connection that reconnects for as long as `run` runs.

It speaks MQTT 3.1.1, which every broker supports and which costs less for each frame. Only `diagnose`
switches it to MQTT 5. It stays there until `leave_mqtt5`, so that later diagnoses need no reconnection.
"""

import asyncio
import itertools
import logging
import random
from collections.abc import Awaitable, Callable, Sequence

from bus.acl_probe import find_acl_denial
from bus.address import BrokerAddress
from bus.client import MqttClient, MqttLogin, OnFrame, await_broker_reply, connect
from bus.failures import BrokerError
from bus.metrics import BROKER_CONNECTED, BROKER_FAILURES
from kubetether.backoff import backoff_seconds
from kubetether.logs import WarnOnce
from kubetether.waiting import wait_at_most
from proto.transport.reconnect import ReconnectPolicy

log = logging.getLogger(__name__)

_STABLE_SECONDS = 10.0
_GRACE_SECONDS = 5.0  # no warning for a broker that starts just after us
_RECHECK_SECONDS = 10.0
_MQTT5_SWITCH_SECONDS = 20.0
_MAX_BRIEF_CONNECTIONS = 3  # after this many in a row, only a stable connection is logged as a recovery


class BrokerLink:
    def __init__(
        self,
        addresses: Sequence[BrokerAddress],
        login: MqttLogin,
        filters: Sequence[str],
        on_frame: OnFrame,
        on_connect: Callable[[], None],
        *,
        metered: bool = False,
    ) -> None:
        """A `metered` link pays for each attempt, so it retries far less often once an outage is long."""
        self.problem: str | None = "not yet connected to the broker"
        self.failure: BrokerError | None = None  # of the latest attempt that failed
        self.on_certificate_refused: Callable[[], None] = lambda: (
            None
        )  # our certificate or the broker's was refused
        self.before_probe: Callable[[], Awaitable[None]] | None = None  # awaited before each publish of one
        self.login = login
        self.connect_seconds = 0.0  # that the latest connection took to set up
        self.was_useful = False  # set it when a valid frame has come on this connection
        self._addresses = addresses
        self._filters = filters
        self._on_frame = on_frame
        self._on_connect = on_connect
        self._retries = ReconnectPolicy(random.Random(), backoff_seconds, metered=metered)
        self._client: MqttClient | None = None
        self._connected = asyncio.Event()
        self._reconnect_requested = asyncio.Event()
        self._suspended_until = 0.0
        self._brief_connections = 0
        self._mqtt5 = False
        self._lacks_mqtt5 = False
        self._denied_topics: tuple[str, str] | None = None
        self._denial: str | None = None
        self._probing = asyncio.Lock()
        self._connection_warning = WarnOnce(log)
        self._acl_warning = WarnOnce(log)

    @property
    def connected(self) -> bool:
        return self._client is not None

    @property
    def has_unread(self) -> bool:
        """Whether messages arrive faster than they are read."""
        return self._client is not None and self._client.has_unread

    @property
    def suspended(self) -> bool:
        return self._suspended_until > asyncio.get_running_loop().time()

    def send(self, topic: str, frame: bytes) -> None:
        """Drops the frame if there is no connection. Delivery is never guaranteed at this layer."""
        if self._client:
            self._client.send(topic, frame)

    async def drain(self) -> None:
        if self._client:
            await self._client.drain()

    def ping(self, timeout_seconds: float) -> None:
        """Checks whether the connection has died silently. Call it when the peer is slow to answer."""
        if self._client:
            self._client.ping(timeout_seconds)

    async def set_subscriptions(self, filters: Sequence[str]) -> bool:
        """Replaces the subscriptions.

        Only one call may run at a time. If it returns False, call it again from `on_connect`.
        """
        self._filters = filters
        if (client := self._client) is None:
            return False
        try:
            await await_broker_reply(client, client.set_subscriptions(filters))
        except BrokerError:
            client.abort()  # the next connection attempt reports the cause
            return False
        return True

    def reconnect(self) -> None:
        """Disconnects cleanly, with no will message or warning, and reconnects at once with the current
        credentials.
        """
        self._reconnect_requested.set()
        self._connected.clear()
        if self._client:  # deferred, since the caller may be handling a frame
            asyncio.get_running_loop().call_soon(self._client.abort)

    def suspend(self, seconds: float) -> None:
        """Disconnects, and does not reconnect for that long."""
        self._suspended_until = asyncio.get_running_loop().time() + seconds
        self.reconnect()

    async def diagnose(self, publish_topic: str, subscribe_topic: str) -> str | None:
        """Describes a topic that the broker's ACL denies, if there is proof of one.

        The description stays in `problem` until the topic is allowed.
        """
        if self._client and not self._client.mqtt5 and not self._lacks_mqtt5:
            await self._switch_version(mqtt5=True)
        await self._probe((publish_topic, subscribe_topic))
        return self._denial

    async def leave_mqtt5(self) -> None:
        """Worth a reconnection to a busy client: with MQTT 5, paho takes about twice the CPU for each message."""
        if self._mqtt5:
            await self._switch_version(mqtt5=False)

    async def _switch_version(self, *, mqtt5: bool) -> None:
        self._mqtt5 = mqtt5
        self.reconnect()
        await wait_at_most(self._connected, _MQTT5_SWITCH_SECONDS)

    async def run(self, on_stop: Callable[[], None]) -> None:
        """When cancelled, calls `on_stop` while frames can still be sent."""
        loop = asyncio.get_running_loop()
        quiet_until = loop.time() + _GRACE_SECONDS
        addresses = itertools.cycle(self._addresses)
        address = next(addresses)
        while True:
            while (suspended_seconds := self._suspended_until - loop.time()) > 0:
                self.problem = "staying off the broker for a while"
                await asyncio.sleep(suspended_seconds)
            self._reconnect_requested.clear()
            mqtt5 = self._mqtt5
            self._retries.attempting(attempted_at := loop.time())
            try:
                async with connect(address, self.login, self._filters, self._on_frame, mqtt5) as client:
                    if self._reconnect_requested.is_set():
                        continue
                    connected_at = loop.time()
                    self.connect_seconds, self.was_useful = connected_at - attempted_at, False
                    self._retries.connected(connected_at)
                    error = await self._serve_connection(address, client, on_stop)
            except BrokerError as failure:
                if mqtt5:  # brokers refuse a version in many ways, so retry with 3.1.1
                    self._mqtt5, self._lacks_mqtt5 = False, failure.reached
                    continue
                self._lacks_mqtt5 = False  # then the version was not the cause
                self.failure = failure
                self.problem = f"cannot connect to the broker at {address}: {failure}"
                BROKER_FAILURES.labels("refused" if failure.refused else "unreachable").inc()
                if failure.refused or loop.time() >= quiet_until:
                    self._connection_warning.report(self.problem)
                if failure.certificate:
                    self.on_certificate_refused()
                wait_seconds = self._retries.failed(
                    loop.time(), reached=failure.reached, refused=failure.refused
                )
            else:
                if self._reconnect_requested.is_set():  # a requested reconnect is not an error
                    continue
                self.problem = f"lost the broker at {address}: {error}"
                self._connection_warning.report(self.problem)
                BROKER_FAILURES.labels("lost").inc()
                self._brief_connections += 1
                if loop.time() - connected_at > _STABLE_SECONDS:
                    self._brief_connections = 0
                wait_seconds = self._retries.lost(loop.time(), was_useful=self.was_useful)
            address = next(addresses)
            await wait_at_most(self._reconnect_requested, wait_seconds)

    async def _serve_connection(
        self, address: BrokerAddress, client: MqttClient, on_stop: Callable[[], None]
    ) -> BrokerError:
        if self._denied_topics and not client.mqtt5:
            self._denial = self._denied_topics = None  # without MQTT 5, no probe could clear it
        self._client, self.problem = client, self._denial
        self._connected.set()
        BROKER_CONNECTED.inc()
        recovered = f"connected to the broker at {address} again"
        try:
            if self._brief_connections < _MAX_BRIEF_CONNECTIONS:
                self._connection_warning.clear(recovered)
            log.debug("connected to the broker at %s", address)
            self._on_connect()
            while not await wait_at_most(client.closed, _RECHECK_SECONDS):
                self._connection_warning.clear(recovered)
                if self._denied_topics:
                    await self._probe(self._denied_topics)
            return await client.ended()
        except asyncio.CancelledError:
            on_stop()
            raise
        finally:
            BROKER_CONNECTED.dec()
            self._client = None
            self._connected.clear()

    async def _probe(self, topics: tuple[str, str]) -> None:
        async with self._probing:
            client = self._client
            if client is None or not client.mqtt5:
                return
            try:
                found = await find_acl_denial(client, *topics, self.before_probe)
            except TimeoutError:
                return
            if found and found.endswith(topics[1]) and topics[1] not in client.filters:
                found = None  # we are no longer subscribed there, so no echo could come
            self._denied_topics = topics if found else None
            self._denial = found and f"{found}; allow it there, or correct --topic-prefix"
            if self._client:
                self.problem = self._denial
            if self._denial:
                self._acl_warning.report(self._denial)
            else:
                self._acl_warning.clear("the broker's ACL no longer denies our topics")
