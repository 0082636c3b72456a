"""Takes a peer's frames and hands its messages to the router, as far as its node's rations allow.

Nothing is decrypted, kept or decoded for a peer that is not admitted. Only its acks count, so that it can be
sent a Close.
"""

import asyncio
import time

from bus.router import Router
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.peer import Peer
from cloudcore.hub.peer_table import PeerTable
from proto.errors import BadFrame
from proto.limits import KIB
from proto.messages import Report, SyncMessage
from proto.transport.frames import Frame

_CHUNKS_PER_TURN = 32
_SMALLEST_CHARGE_BYTES = 2 * KIB  # so that a limit on bytes also limits the number of frames


class Inbox:
    def __init__(self, peers: PeerTable, devices: DeviceRegistry, router: Router[str]) -> None:
        self._peers = peers
        self._devices = devices
        self._router = router
        self._loop = asyncio.get_running_loop()

    def receive(self, peer: Peer, frame: Frame) -> None:
        """Raises BadFrame or ProtocolError. A frame that anyone could have sent costs the node nothing."""
        now, session, rations = self._loop.time(), peer.session, peer.rations
        if not peer.admitted:
            if peer.unadmitted_room_bytes <= 0:
                raise BadFrame("not-admitted")
            session.accept_acks(frame, now)
            peer.unadmitted_room_bytes -= max(len(frame.payload), _SMALLEST_CHARGE_BYTES)
            return
        if now >= rations.held_until:
            session.accept(frame, now)
            rations.spend("frames", 1, now)
            rations.spend("bytes", len(frame.payload), now)
        elif rations.needs_keep_alive(now):
            session.accept_acks(frame, now)
            rations.on_keep_alive(now)
        else:
            raise BadFrame("rationed")
        if session.pieces.received_at == now:
            self._devices.by_name[peer.name].heard_at = time.time()
        self.read(peer, now)

    def read(self, peer: Peer, now: float) -> None:
        """Handles a few messages. One frame can hold thousands, so the rest wait for the peer's next turn."""
        session, rations = peer.session, peer.rations
        left = _CHUNKS_PER_TURN
        while left and session.has_unread and peer.admitted and now >= rations.held_until:
            left -= 1
            rations.spend("messages", 1, now)
            if (message := session.read()) is None:
                continue
            if isinstance(message, Report):
                rations.on_report(message, now)
            if not self._router.dispatch(message, peer.name) and isinstance(message, SyncMessage):
                self._peers.restart(peer)
