"""TLS handshakes, and resets of unknown sessions. Any broker client can cause them, so both are rate-limited."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable

from bus.metrics import DROPPED_FRAMES
from bus.tls import TlsCipher, session_context
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.hub.publish_limiter import PublishLimiter
from cloudcore.trust.keyring import Keyring
from kubetether.handlers import report_failure
from kubetether.logs import WarnOnce, printable
from kubetether.rates import TokenBucket
from proto import names
from proto.errors import BadFrame
from proto.transport.frames import Frame, FrameType
from proto.transport.listener import Authenticated, SessionListener

log = logging.getLogger(__name__)

_MAX_WAITING_HELLOS = 8192
_MAX_UNKNOWN_IDS = 1024


class _RateLimits:
    def __init__(self, nodes: NodeCache) -> None:
        self.by_node_id: dict[str, TokenBucket] = {}
        self._nodes = nodes
        self._unknown_nodes = TokenBucket(per_second=20, burst=50)
        self._by_unknown_id: OrderedDict[str, TokenBucket] = OrderedDict()

    def allow(self, node_id: str, now: float) -> bool:
        if node_id not in self._nodes.names_by_id:
            return self._limit_of_unknown(node_id).take(now) and self._unknown_nodes.take(now)
        if node_id not in self.by_node_id:
            self.by_node_id[node_id] = TokenBucket(per_second=2, burst=12)
        return self.by_node_id[node_id].take(now)

    def _limit_of_unknown(self, node_id: str) -> TokenBucket:
        """So that one deleted device cannot use up what all unknown ids share."""
        if node_id not in self._by_unknown_id:
            self._by_unknown_id[node_id] = TokenBucket(per_second=1, burst=12)
            if len(self._by_unknown_id) > _MAX_UNKNOWN_IDS:
                self._by_unknown_id.popitem(last=False)
        return self._by_unknown_id[node_id]


class HandshakeLimiter:
    def __init__(
        self,
        nodes: NodeCache,
        keyring: Keyring,
        reply: Callable[[str, bytes], object],
        publishes: PublishLimiter | None,
    ) -> None:
        self._keyring = keyring
        self.on_authority()
        self._nodes = nodes
        self._reply = reply
        self._publishes = publishes
        self._loop = asyncio.get_running_loop()
        self._listener = SessionListener(lambda: TlsCipher(self._context))
        self._hellos: OrderedDict[str, Frame] = OrderedDict()  # the latest of each node
        self._waiting = asyncio.Event()
        # Separate limits, so that junk frames cannot use up a node's handshakes.
        self._hello_limits, self._reset_limits = _RateLimits(nodes), _RateLimits(nodes)
        self._warnings = WarnOnce(log)

    def on_authority(self) -> None:
        self._context = session_context(self._keyring.credentials, cloud=True)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old and not (new and new.fingerprint):
            for limits in (self._hello_limits, self._reset_limits):
                limits.by_node_id.pop(names.node_id(old.name), None)

    def receive(self, node_id: str, frame: Frame) -> Authenticated | None:
        """Handles a frame that belongs to no open session."""
        now = self._loop.time()
        if frame.type is FrameType.FINISH:
            return self._finish(node_id, frame, now)
        if frame.sealed:
            self._reset(node_id, frame, now)
            raise BadFrame("unknown-session")
        if frame.type is not FrameType.HELLO:
            raise BadFrame("unexpected")
        if len(self._hellos) >= _MAX_WAITING_HELLOS or not self._hello_limits.allow(node_id, now):
            raise BadFrame("rate-limited")
        self._hellos[node_id] = frame
        self._waiting.set()
        return None

    async def run(self) -> None:
        """A handshake costs milliseconds, so the open sessions are served between any two."""
        while True:
            await self._waiting.wait()
            if self._publishes:
                await self._publishes.spare_turn()
            node_id, frame = self._hellos.popitem(last=False)
            if not self._hellos:
                self._waiting.clear()
            now = self._loop.time()
            self._listener.expire(now)
            try:
                self._reply(node_id, self._listener.hello(node_id, frame, now))
            except BadFrame as error:
                DROPPED_FRAMES.labels(error.cause).inc()
            except Exception as error:
                report_failure(self._warnings, f"the handshake of {node_id}", error)
            await asyncio.sleep(0.001)

    def _finish(self, node_id: str, frame: Frame, now: float) -> Authenticated | None:
        try:
            outcome = self._listener.finish(node_id, frame, now)
        except BadFrame:
            self._reset(node_id, frame, now)
            raise
        if isinstance(outcome, Authenticated):
            return outcome
        self._reply(node_id, outcome.alert)
        if node_id in self._nodes.names_by_id:
            self._warnings.report(f"a handshake as {node_id} failed: {printable(outcome.cause)}")
        raise BadFrame("bad-handshake")

    def _reset(self, node_id: str, frame: Frame, now: float) -> None:
        if self._reset_limits.allow(node_id, now):
            self._reply(node_id, Frame(FrameType.RESET, frame.session).encode())
