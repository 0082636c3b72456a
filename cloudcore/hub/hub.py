"""The hub sends each connected node its desired state, and receives what the node sends.

A changed key or a received frame only queues a peer. One task serves the queued peers in turn, so a burst
of changes leaves as one batch for each node, and no node's backlog delays another node.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from bus.router import Router
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.hub.change_queue import ChangeQueue
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.handshakes import HandshakeLimiter
from cloudcore.hub.inbox import Inbox
from cloudcore.hub.pause import PauseState
from cloudcore.hub.peer import Peer
from cloudcore.hub.peer_queue import PeerQueue
from cloudcore.hub.peer_table import PeerTable
from cloudcore.hub.resyncs import count_resync
from cloudcore.hub.served_shards import ServedShards
from cloudcore.hub.transport import BrokerTransport
from cloudcore.trust.keyring import Keyring
from kubetether.handlers import report_failure
from kubetether.logs import WarnOnce
from proto.capabilities import Capability
from proto.errors import BadFrame, ProtocolError
from proto.messages import Ack, Batch, Branches, CloseReason, Health, Summary
from proto.names import shard_of
from proto.sync.cloud import CloudSync
from proto.transport.frames import Frame, FrameType
from proto.transport.pieces import NEVER

log = logging.getLogger(__name__)

_WILL_PROBE_SECONDS = 5.0  # for a node to answer, after the broker has published its last will
_BROKER_TIMEOUT_SECONDS = 10.0
_RENEWAL_RETRY_SECONDS = 600.0
_KEPT_ERROR_CHARS = 1024


class Hub:
    def __init__(
        self,
        transport: BrokerTransport,
        handshakes: HandshakeLimiter,
        peers: PeerTable,
        router: Router[str],
        nodes: NodeCache,
        devices: DeviceRegistry,
        served: ServedShards,
        pause: PauseState,
        desired: DesiredState,
        changes: ChangeQueue,
        keyring: Keyring,
        renewals_are_late: Callable[[], bool],
    ) -> None:
        self._transport = transport
        self._handshakes = handshakes
        self._peers = peers
        self._inbox = Inbox(peers, devices, router)
        self._nodes = nodes
        self._devices = devices
        self._served = served
        self._pause = pause
        self._desired = desired
        self._changes = changes
        self._keyring = keyring
        self._loop = asyncio.get_running_loop()
        self._queue = PeerQueue(transport, self._serve_if_open, renewals_are_late)
        self._warnings = WarnOnce(log)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(
                self._transport.run(self._on_frame, self._close_all, lambda: bool(self._peers.admitted)),
                name="transport",
            )
            tasks.create_task(self._handshakes.run(), name="handshakes")
            tasks.create_task(self._queue.run(), name="sessions")

    def on_keys(self, node: str, _keys: object) -> None:
        if peer := self._peers.admitted.get(node):
            self._queue.add_delivery(peer)

    def probe(self, node: str) -> None:
        """Asks the node for an ack. While one is due, the session asks again by itself, at the link's pace."""
        if (peer := self._peers.admitted.get(node)) and peer.session.pieces.waiting_since == NEVER:
            peer.session.pieces.probe(self._loop.time())
            peer.wake()

    def on_sync_failed(self, node: str) -> None:
        if peer := self._peers.admitted.get(node):
            self._peers.restart(peer)

    def on_kinds(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            if (peer := self._peers.admitted.get(node)) and peer.sync:
                peer.sync.touch_kinds()
                self._queue.add_delivery(peer)

    def on_pause(self) -> None:
        for peer in self._peers.admitted.values():
            self._queue.add_delivery(peer)

    def _serve_if_open(self, peer: Peer) -> None:
        if self._peers.by_session.get((peer.id, peer.session.id)) is peer:
            self._serve_isolated(peer)

    def _serve_isolated(self, peer: Peer) -> None:
        """A bug that one node's state triggers must not stop the other sessions."""
        try:
            self._serve(peer)
        except Exception as error:
            report_failure(self._warnings, f"the session of {peer.id}", error)
            self._peers.restart(peer)

    def _serve(self, peer: Peer) -> None:
        if peer.admitted:
            self._changes.catch_up(peer.name)
        now, session = self._loop.time(), peer.session
        if not peer.admitted and not peer.closing:
            self._peers.authorize(peer, now)
        if now >= (ends_at := self._ends_at(peer, now)) or (
            not peer.admitted and peer.closing and session.all_acked
        ):
            if peer.admitted:
                self._devices.failed.notify(peer.name, "the session broke: the node went silent")
            elif peer.closing and self._transport.limiter:
                self._publish(peer, now)  # its Close may have waited for this turn
            self._peers.end(peer, "it has gone silent")
            return
        try:
            if session.has_unread:
                self._inbox.read(peer, now)
            if peer.admitted and peer.waiting_health and now >= peer.rations.available_at("health"):
                self.on_health(peer.name, peer.waiting_health)
            if peer.admitted and time.time() >= peer.renew_at:
                peer.renew_at = time.time() + _RENEWAL_RETRY_SECONDS
                session.send(self._keyring.renewal(peer.name, peer.certificate))
            if peer.admitted and peer.sync:
                health = self._devices.by_name[peer.name].health
                peer.sync.store_failing = bool(health and health.store_error)
                if peer.sync.store_failing and peer.sync.is_stuck():
                    self._peers.close(
                        peer, CloseReason.RESYNC, "deletes are waiting behind a batch that cannot be stored"
                    )
                    return
                self._deliver(peer, peer.sync, now)
            self._publish(peer, now)
        except ProtocolError as error:
            self._peers.on_protocol_error(peer, error)
        if session.pieces.overdue:
            self._transport.link.ping(_BROKER_TIMEOUT_SECONDS)
        peer.timer.set(min(ends_at, self._due_at(peer, now), session.pieces.deadline))

    def _deliver(self, peer: Peer, sync: CloudSync, now: float) -> None:
        session, sizes = peer.session, self._peers.batch_sizes
        has_room = bool(sync.unacked_bytes) and not sizes.is_busy and session.has_room_for_batch(now)
        if sync.may_have_messages(has_room) and self._queue.may_deliver(peer):
            wire_bytes = min(sizes.limit_bytes, session.batch_bytes(now))
            for message in sync.step(
                paused=self._pause.active, wire_bytes=wire_bytes, link_has_room=has_room
            ):
                session.send(message)
                if isinstance(message, Batch):
                    peer.rations.on_batch(message)
        sizes.set_unacked(peer.name, sync.unacked_bytes)
        if (learned := sync.take_confirmed()) is not None:
            self._devices.stored.notify(peer.name, learned)

    def _due_at(self, peer: Peer, now: float) -> float:
        """When a certificate is to be renewed, or a ration allows what has waited for it."""
        if not peer.admitted:
            return NEVER
        renew_at = now + peer.renew_at - time.time()
        if not (peer.session.has_unread or peer.waiting_health):
            return renew_at
        return min(
            renew_at,
            peer.rations.held_until if peer.session.has_unread else NEVER,
            peer.rations.available_at("health") if peer.waiting_health else NEVER,
        )

    def _publish(self, peer: Peer, now: float) -> None:
        session, in_turns = peer.session, self._transport.limiter and not peer.closing
        frames = session.poll_one_piece(now) if in_turns else session.poll(now)
        for frame in frames:
            self._transport.publish(peer.id, frame)
        if peer.streams and frames:
            peer.rations.on_stream_frames(frames)
        if in_turns and frames and not session.is_idle:
            peer.wake()

    def _ends_at(self, peer: Peer, now: float) -> float:
        if peer.admitted and peer.session.suspected_at == NEVER:
            return peer.session.silence_deadline
        # A last will proves nothing while this replica, or the node, may still be reconnecting to the broker.
        back_at = (
            self._transport.connected_at if self._transport.link.connected else now
        ) + _BROKER_TIMEOUT_SECONDS
        probe_deadline = max(peer.session.probe_deadline(_WILL_PROBE_SECONDS), back_at)
        return min(peer.ends_at, peer.session.silence_deadline, probe_deadline)

    def _on_frame(self, sender: str, frame: Frame) -> None:
        if peer := self._peers.by_session.get((sender, frame.session)):
            self._on_peer_frame(peer, frame)
        elif frame.type is FrameType.RESET:  # the MQTT last will of a node
            if peer := self._peers.admitted.get(self._nodes.names_by_id.get(sender, "")):
                peer.session.suspect(self._loop.time())
                peer.wake()
        elif frame.type is FrameType.HELLO and not self._peers.may_connect(sender, self._loop.time()):
            raise BadFrame("rationed")
        elif authenticated := self._handshakes.receive(sender, frame):
            peer = self._peers.by_session[sender, authenticated.session.id] = Peer(
                sender, authenticated, self._queue.add_answer
            )
            peer.wake()

    def _on_peer_frame(self, peer: Peer, frame: Frame) -> None:
        if not frame.sealed:
            raise BadFrame("repeated")
        try:
            self._inbox.receive(peer, frame)
        except ProtocolError as error:
            self._peers.on_protocol_error(peer, error)
        except BadFrame:
            raise
        except Exception as error:
            report_failure(self._warnings, f"the session of {peer.id}", error)
            self._peers.restart(peer)
        peer.wake()

    def on_summary(self, node: str, summary: Summary) -> None:
        peer, device = self._peers.admitted[node], self._devices.by_name[node]
        if peer.sync:
            raise ProtocolError("a second summary came")
        count_resync(device.sync, summary.store_id)
        device.sync = peer.sync = CloudSync(
            NodeView(self._desired, node),
            self._desired.packer,
            summary,
            has_transfers=peer.session.terms.has(Capability.TRANSFERS),
            former=device.sync,
        )
        device.store_id = summary.store_id
        assigned = sum(1 for kind in self._desired.kinds_of(node) for _ in self._desired.keys_of(node, kind))
        peer.rations.spend("objects", assigned + len(summary.kinds), self._loop.time())
        self._devices.changed.notify(node)

    def on_branches(self, node: str, branches: Branches) -> None:
        self._open_sync(node).receive(branches)
        self._peers.admitted[node].rations.on_branches(branches, self._loop.time())

    def on_ack(self, node: str, ack: Ack) -> None:
        self._devices.acked.notify(node, self._open_sync(node).receive(ack))

    def on_health(self, node: str, health: Health) -> None:
        """A change costs a write to the Node, so past the ration only the latest one counts, and later."""
        peer, device, now = self._peers.admitted[node], self._devices.by_name[node], self._loop.time()
        health, peer.waiting_health = (
            replace(health, store_error=health.store_error[:_KEPT_ERROR_CHARS]),
            None,
        )
        if device.health and device.health.kubelet != health.kubelet:
            peer.rations.spend("health", 1, now)  # it cannot wait: the statuses behind it depend on it
        elif device.health and not peer.rations.take("health", now):
            peer.waiting_health = health
            return
        device.health = health
        device.clock_skew_seconds = 0 if health.clock is None else health.clock - time.time()
        self._devices.changed.notify(node)

    def _open_sync(self, node: str) -> CloudSync:
        if (sync := self._peers.admitted[node].sync) is None:
            raise ProtocolError("sync began without a summary")
        return sync

    def on_shards(self) -> None:
        try:
            self._drop_nodes(self._transport.shards - self._served.current)
        finally:  # whatever happens, two replicas must not send to the same nodes
            self._transport.serve(self._served.current)

    def _drop_nodes(self, lost: frozenset[int]) -> None:
        """Sends each Close only once. If that is lost, the next replica's announcement has the same effect."""
        for peer in [peer for peer in self._peers.by_session.values() if shard_of(peer.id) in lost]:
            if peer.admitted:
                self._peers.close(peer, CloseReason.STOPPING, "another replica takes over")
                self._serve_isolated(peer)
            self._peers.end(peer, "")
        for name in self._nodes.edges_in(lost):
            self._devices.by_name.pop(name, None)
            self._devices.removed.notify(name)

    def on_authority(self) -> None:
        # Reconnect first: if the broker does not match the new CA bundle, no node must be sent that bundle.
        self._transport.link.reconnect()
        for peer in self._peers.admitted.values():
            self._peers.review_certificate(peer)
            peer.wake()

    def _close_all(self) -> None:
        for peer in list(self._peers.admitted.values()):
            self._peers.close(peer, CloseReason.STOPPING, "cloudcore is stopping")
            self._serve_isolated(peer)
