"""Decides which peer the hub serves next. Reading and answering the nodes comes before delivering more to them.

Each batch brings an ack, and a node that gets no answer sends probes. A replica that kept delivering while those
piled up would fall ever further behind, until its sessions timed out.

Renewing the nodes' Leases comes first too. A renewal takes several turns of the event loop, so it is slow while
each turn builds batches, and a late one makes Kubernetes mark a connected node NotReady.

With a cap on the publish rate, publishes are scarce and CPU is not. All peers then take turns in one order, so
that one frame carries both an answer and a batch.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from cloudcore.hub.peer import Peer
from cloudcore.hub.transport import BrokerTransport

_PEERS_PER_TURN = 50
_TURN_SECONDS = 0.005  # one large batch takes about as long
# While renewals are late, a turn of deliveries is followed by a wait: this many times as long, up to a limit.
_WAIT_FACTOR = 9
_MAX_WAIT_SECONDS = 0.05


class PeerQueue:
    def __init__(
        self, transport: BrokerTransport, serve: Callable[[Peer], None], renewals_are_late: Callable[[], bool]
    ) -> None:
        self._renewals_are_late = renewals_are_late
        self._transport = transport
        self._serve = serve
        self._answers: OrderedDict[Peer, None] = OrderedDict()
        self._deliveries: OrderedDict[Peer, None] = OrderedDict()
        self._delivering: Peer | None = None
        self._busy = asyncio.Event()

    def add_answer(self, peer: Peer) -> None:
        """For a peer that has sent a frame, or whose timer is due."""
        (self._deliveries if self._transport.limiter else self._answers)[peer] = None
        self._busy.set()

    def add_delivery(self, peer: Peer) -> None:
        self._deliveries[peer] = None
        self._busy.set()

    def may_deliver(self, peer: Peer) -> bool:
        """Whether the peer that is being served may be sent a batch. If not, it is served again in its turn."""
        if peer is self._delivering or not (
            self._deliveries or self._is_behind() or self._renewals_are_late()
        ):
            return True
        self.add_delivery(peer)
        return False

    async def run(self) -> None:
        while await self._busy.wait():
            await self._serve_turn(self._answers, _PEERS_PER_TURN)
            started, delivers = time.monotonic(), bool(self._deliveries)
            # Never none, or a flood of frames would stop all deliveries.
            await self._serve_turn(self._deliveries, 1 if self._is_behind() else _PEERS_PER_TURN)
            if delivers and not (self._answers or self._transport.limiter) and self._renewals_are_late():
                await asyncio.sleep(min(_WAIT_FACTOR * (time.monotonic() - started), _MAX_WAIT_SECONDS))
            elif self._answers or self._deliveries:
                await asyncio.sleep(0)
            else:
                self._busy.clear()
            await self._transport.link.drain()

    def _is_behind(self) -> bool:
        return self._transport.link.has_unread or len(self._answers) > _PEERS_PER_TURN

    async def _serve_turn(self, peers: OrderedDict[Peer, None], most: int) -> None:
        ends_at = time.monotonic() + _TURN_SECONDS
        for _ in range(min(len(peers), most)):
            if limiter := self._transport.limiter:
                await limiter.session_turn()
            peer, _ = peers.popitem(last=False)
            self._delivering = peer if peers is self._deliveries else None
            self._serve(peer)
            self._delivering = None
            if time.monotonic() >= ends_at:
                break
