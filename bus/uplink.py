"""The edge's connection to the cloud: `proto.transport.dialer`, driven by a broker link and the event loop's clock.

Each message goes to the one handler that `router` has for its type. The table is in `edgecore.wiring`.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Sequence

from bus.access import BrokerAccess
from bus.address import BrokerAddress
from bus.client import MqttLogin
from bus.link import BrokerLink
from bus.metrics import DROPPED_FRAMES
from bus.router import Router
from bus.timer import DeadlineTimer
from bus.tls import Credentials, TlsCipher, session_context
from bus.topics import Topics
from kubetether import __version__
from kubetether.backoff import backoff_seconds
from kubetether.handlers import Handlers, report_failure
from kubetether.logs import WarnOnce
from proto.capabilities import ALL_CAPABILITIES, NO_CAPABILITIES, Capability, Terms
from proto.errors import BadFrame, ProtocolError
from proto.limits import HEARTBEAT_SECONDS
from proto.messages import Channel, CloseReason, Message, SyncMessage, bundle_digest
from proto.names import node_id
from proto.transport.dialer import SILENCE, SessionDialer, SessionEnded, SessionOpened
from proto.transport.frames import NO_SESSION, Frame, FrameType
from proto.transport.session import Session

log = logging.getLogger(__name__)

_BROKER_TIMEOUT_SECONDS = 3.0
_KEEPALIVE_MARGIN_SECONDS = 10  # so that a link with heartbeats sends no MQTT pings
_DIAGNOSIS_INTERVAL_SECONDS = 1800.0
_STAY_AWAY_SECONDS = 120.0  # each login disconnects the other device that has this identity


class Uplink:
    def __init__(
        self,
        node: str,
        credentials: Credentials,
        brokers: Sequence[BrokerAddress],
        topics: Topics,
        access: BrokerAccess | None = None,
        heartbeat_seconds: int = HEARTBEAT_SECONDS,
        *,
        metered: bool = False,
        images_over_link: bool = False,
    ) -> None:
        withheld = NO_CAPABILITIES if images_over_link else Capability.IMAGES_OVER_LINK
        self.offer = Terms(ALL_CAPABILITIES & ~withheld, heartbeat_seconds)
        self.router = Router[()]()
        self.session_opened = Handlers[SessionOpened]()  # it may replace a session that never ended
        self.session_ended = Handlers[SessionEnded]()  # also after a handshake that failed
        own_id = node_id(node)
        self._loop = asyncio.get_running_loop()
        self._up, self._down = topics.up(own_id), topics.down(own_id)
        self._dialer = SessionDialer(
            node,
            __version__,
            lambda: TlsCipher(self._context),
            random.SystemRandom(),
            backoff_seconds,
            self.offer,
        )
        will = self._up, Frame(FrameType.RESET, NO_SESSION).encode()
        keepalive_seconds = heartbeat_seconds + _KEEPALIVE_MARGIN_SECONDS
        login = MqttLogin(
            own_id, lambda: self._credentials, access or BrokerAccess(), will, keepalive_seconds
        )
        self.link = BrokerLink(brokers, login, [self._down], self._receive, self._connected, metered=metered)
        self._unanswered = asyncio.Event()
        self._timer = DeadlineTimer(self._flush)
        self._flush_due = False
        self._polling = False
        self._started = False
        self._failures = WarnOnce(log)
        self.use_credentials(credentials)

    @property
    def session(self) -> Session | None:
        return self._dialer.session

    def use_credentials(self, credentials: Credentials) -> None:
        """Starts a handshake with them. The current session stays until that is complete."""
        self._credentials = credentials
        self._context = session_context(credentials, cloud=False)
        self._dialer.bundle = bundle_digest(credentials.bundle)
        self._dialer.redial()
        self.flush_soon()

    def send(self, session: Session, message: Message) -> None:
        """Drops the message if `session` is no longer the current one."""
        if session is self._dialer.session:
            try:
                session.send(message)
            except ProtocolError as error:
                self.close(CloseReason.BAD_PROTOCOL, str(error))
            self.flush_soon()

    def add_source(self, channel: Channel, pull: Callable[[], Message | None]) -> Callable[[], None]:
        """For a sender that could outrun the link. `pull` is asked for a message only when one can be sent.

        Returns what to call when it has something to send. It is then asked until it has none, or the session ends.
        """

        def pull_isolated(_room_bytes: int, _now: float) -> Message | None:
            try:
                return pull()
            except Exception as error:
                report_failure(self._failures, f"the source of {channel.name.lower()}", error)
                return None

        def notify() -> None:
            if session := self.session:
                session.offer(channel, pull_isolated)
                self.flush_soon()

        return notify

    def close(self, reason: CloseReason, message: str) -> None:
        """Ends the session. The dialer then opens another."""
        if self._polling:  # a source has found a fault while a frame is being filled
            self._loop.call_soon(self.close, reason, message)
            return
        self._dialer.close(reason, message, self._loop.time())
        self.flush_soon()

    def restart_session(self) -> None:
        """For a sync message that may be lost. The next session compares digests, and so finds what is missing."""
        self.close(CloseReason.RESYNC, "edgecore had an internal error")

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.link.run(self._send_close), name="broker")
                tasks.create_task(self._diagnose_when_unanswered(), name="diagnosis")
        finally:
            self._started = False
            self._timer.cancel()

    async def diagnose(self) -> str | None:
        """Returns a message if the broker can be shown to deny one of this node's topics."""
        return await self.link.diagnose(self._up, self._down)

    async def _diagnose_when_unanswered(self) -> None:
        while await self._unanswered.wait():
            await self.diagnose()
            await asyncio.sleep(_DIAGNOSIS_INTERVAL_SECONDS)
            self._unanswered.clear()

    def _send_close(self) -> None:
        for frame in self._dialer.shut_down(self._loop.time()):
            self.link.send(self._up, frame)

    def _connected(self) -> None:
        self._started = True
        self._dialer.on_connected(self._loop.time(), self.link.connect_seconds)
        self._flush()

    def _receive(self, topic: str, data: bytes) -> None:
        try:
            if topic != self._down:
                raise BadFrame("wrong-topic" if topic else "retained")
            self._dialer.receive(data, self._loop.time())
        except BadFrame as error:
            DROPPED_FRAMES.labels(error.cause).inc()
        else:
            self.link.was_useful = True
            # Handlers run first, so that an immediate answer leaves in the same frame as the ack.
            self._dispatch_events()
            self.flush_soon()

    def flush_soon(self) -> None:
        """Sends what the session has, in the next turn of the event loop."""
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if not self._started:
            return
        now = self._loop.time()
        self._polling = True
        try:
            frames = self._dialer.poll(now)
        finally:
            self._polling = False
        for frame in frames:
            self.link.send(self._up, frame)
        if (session := self.session) and session.pieces.overdue:
            self.link.ping(_BROKER_TIMEOUT_SECONDS + session.pieces.answer_seconds)
        self._timer.set(self._dialer.deadline)
        if self._dialer.unanswered and self.link.connected:
            self._unanswered.set()
        self._dispatch_events()

    def _dispatch_events(self) -> None:
        for event in self._dialer.take_events():
            if isinstance(event, SessionOpened):
                self.session_opened.notify(event)
            elif isinstance(event, SessionEnded):
                if event.reason in (CloseReason.DUPLICATE_IDENTITY, CloseReason.WRONG_KEY):
                    self.link.suspend(_STAY_AWAY_SECONDS)
                elif event.reason == SILENCE and self.link.connected:
                    self.link.reconnect()  # drops what the broker has queued, which a handshake would wait behind
                self.session_ended.notify(event)
            else:
                self._dispatch_message(event)

    def _dispatch_message(self, message: Message) -> None:
        try:
            if not self.router.dispatch(message) and isinstance(message, SyncMessage):
                self.restart_session()
        except ProtocolError as error:
            self.close(CloseReason.BAD_PROTOCOL, str(error))
