"""The peers of this replica: which is admitted as its node, and how a session is closed."""

import asyncio
import logging
import time
from functools import partial

from prometheus_client import Gauge

from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.hub.batch_sizes import BatchSizes
from cloudcore.hub.devices import Device, DeviceRegistry
from cloudcore.hub.duplicate_identity import is_duplicate
from cloudcore.hub.pause import PauseState
from cloudcore.hub.peer import Peer
from cloudcore.hub.rations import NodeRations
from cloudcore.hub.traffic import TrafficMeter
from cloudcore.trust.keyring import Keyring
from kubetether.logs import WarnOnce, printable
from proto.capabilities import grant
from proto.errors import ProtocolError
from proto.limits import MIB
from proto.messages import PROTOCOL_VERSION, Close, CloseReason, Message, Welcome

log = logging.getLogger(__name__)

SESSIONS = Gauge("kubetether_sessions", "Nodes that have a session with this process.")

_CACHE_LAG_SECONDS = 2.0  # a node can finish joining before the watch has shown its Node
_LINGER_SECONDS = 4.0  # how long a Close is repeated
_CLOSING_BYTES = (
    4 * MIB
)  # a node may have a window of frames in flight, and repeat it, before the Close arrives


class PeerTable:
    def __init__(
        self,
        nodes: NodeCache,
        devices: DeviceRegistry,
        pause: PauseState,
        keyring: Keyring,
        traffic: TrafficMeter,
    ) -> None:
        self.batch_sizes = BatchSizes()
        self.admitted: dict[str, Peer] = {}  # by node name
        # By node id and session id. It also has the peers that are not admitted yet, or are closing.
        self.by_session: dict[tuple[str, bytes], Peer] = {}
        self._nodes = nodes
        self._devices = devices
        self._pause = pause
        self._keyring = keyring
        self._traffic = traffic
        self._loop = asyncio.get_running_loop()
        self._warnings = WarnOnce(log)
        SESSIONS.set_function(lambda: len(self.admitted))

    def may_connect(self, node_id: str, now: float) -> bool:
        """Whether the node has a session left in its ration. Only the holder of its key can use that up."""
        device = self._devices.by_name.get(self._nodes.names_by_id.get(node_id, ""))
        return device is None or device.rations.has("sessions", now)

    def authorize(self, peer: Peer, now: float) -> None:
        """Admits the peer if an edge Node has its name and its key, and otherwise closes its session."""
        node = self._nodes.edges.get(peer.name) if self._nodes.names_by_id.get(peer.id) == peer.name else None
        if peer.hello.protocol < 1:
            self.close(peer, CloseReason.BAD_PROTOCOL, "no such protocol version")
        elif node and node.fingerprint == peer.fingerprint:
            self._admit(peer)
        elif now < peer.authenticated_at + _CACHE_LAG_SECONDS:
            peer.timer.set(now + 0.1)
        elif node:
            self.close(peer, CloseReason.WRONG_KEY, "the Node has another key")
        else:
            self.close(peer, CloseReason.NODE_MISSING, "there is no such edge Node")

    def _admit(self, peer: Peer) -> None:
        device = self._devices.by_name.setdefault(peer.name, Device(rations=NodeRations(peer.name)))
        device.rations.take("sessions", self._loop.time())
        if is_duplicate(device, peer.hello.instance[:16], time.monotonic()):
            self._warnings.report(f"two devices are using the identity of {peer.name}")
            self.close(peer, CloseReason.DUPLICATE_IDENTITY, "another device has this identity")
            self._devices.changed.notify(peer.name)
            return
        if former := self.admitted.get(peer.name):
            former.admitted = False
            former.end_streams()
            self.end(former, "")
        peer.admitted, peer.rations, peer.unadmitted_room_bytes = True, device.rations, _CLOSING_BYTES
        self.admitted[peer.name] = peer
        self._traffic.follow(peer.id, peer.session)
        self.review_certificate(peer)
        device.connected, device.agent, device.heard_at = True, peer.hello.agent, time.time()
        device.send, device.health, device.store_id = partial(self._send, peer), None, ""
        device.terms = grant(peer.hello)
        peer.session.use(device.terms)
        peer.session.send(Welcome(min(peer.hello.protocol, PROTOCOL_VERSION), *device.terms))
        log.info("%s is connected", peer.name)
        self._devices.changed.notify(peer.name)

    def review_certificate(self, peer: Peer) -> None:
        authority = self._keyring.authority
        peer.renew_at = self._keyring.renew_at(peer.certificate, peer.hello.bundle)
        device = self._devices.by_name[peer.name]
        device.authority = authority.pin if authority.issued(peer.certificate) else ""
        device.certificate_expires = int(peer.certificate.not_valid_after_utc.timestamp())

    def _send(self, peer: Peer, message: Message) -> None:
        if peer.admitted:
            try:
                peer.session.send(message)
            except ProtocolError as error:
                self.on_protocol_error(peer, error)
            peer.wake()

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old is None or not old.fingerprint:
            return
        if gone := not (new and new.fingerprint):
            self._devices.by_name.pop(old.name, None)
        if peer := self.admitted.get(old.name):
            if new is None:
                # NODE_DELETED purges the device, so the deletion must be deliberate. A restore can lose a
                # Node, and a cloud controller deletes any Node that is not Ready.
                deliberate = old.ready and not (self._nodes.informer.relisting or self._pause.active)
                self.close(
                    peer,
                    CloseReason.NODE_DELETED if deliberate else CloseReason.NODE_MISSING,
                    "the Node is gone",
                )
            elif new.fingerprint != peer.fingerprint:
                self.close(peer, CloseReason.WRONG_KEY, "the Node has another key")
        if gone:
            self._devices.removed.notify(old.name)

    def on_close(self, node: str, close: Close) -> None:
        if close.reason != CloseReason.STOPPING:
            self._devices.failed.notify(node, f"the node closed its session: {close.message}")
        self.end(self.admitted[node], printable(close.message))

    def on_protocol_error(self, peer: Peer, error: ProtocolError) -> None:
        self._warnings.report(f"closing the session of {peer.id}: {printable(str(error))}")
        self.close(peer, CloseReason.BAD_PROTOCOL, str(error))

    def restart(self, peer: Peer) -> None:
        """The session's sync state cannot be trusted any more. The next session compares digests."""
        self.close(peer, CloseReason.RESYNC, "cloudcore had an internal error")

    def close(self, peer: Peer, reason: CloseReason, message: str) -> None:
        """Sends the node a Close, and keeps the session just long enough for it to arrive."""
        if peer.closing:
            self.end(peer, message)
            return
        if reason is not CloseReason.STOPPING and self._nodes.names_by_id.get(peer.id) == peer.name:
            verb = "closed" if peer.admitted else "refused"
            self._devices.failed.notify(peer.name, f"cloudcore {verb} a session: {message}")
        self._mark_disconnected(peer, message)
        # The broker keeps disconnecting a device with a duplicate identity, so it takes longer to reach.
        peer.ends_at = self._loop.time() + _LINGER_SECONDS * (
            5 if reason is CloseReason.DUPLICATE_IDENTITY else 1
        )
        peer.session.send_close(Close(reason, message))
        peer.wake()

    def end(self, peer: Peer, why: str) -> None:
        """Drops the session without a word to the node."""
        self._mark_disconnected(peer, why)
        self.by_session.pop((peer.id, peer.session.id), None)
        peer.timer.close()

    def _mark_disconnected(self, peer: Peer, why: str) -> None:
        if peer.admitted:
            peer.admitted, peer.sync = False, None
            peer.end_streams()
            peer.session.stop_reading()  # the peer lingers, and its Device refers to it until the next session
            del self.admitted[peer.name]
            self.batch_sizes.set_unacked(peer.name, 0)
            log.info("%s is disconnected: %s", peer.name, printable(why))
            if device := self._devices.by_name.get(peer.name):
                device.connected = False
                self._devices.changed.notify(peer.name)
