"""A broker connection that is kept up, for as long as `run` runs."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence

from bus.address import BrokerAddress
from bus.client import Client, LinkError, Login, OnFrame, connect
from kubetether.backoff import Backoff
from kubetether.logs import Fault

log = logging.getLogger(__name__)

_STEADY_SECONDS = 10.0
_GRACE_SECONDS = 5.0  # a broker that starts a moment after us is no fault


class Link:
    def __init__(
        self,
        addresses: Sequence[BrokerAddress],
        login: Login,
        filters: Sequence[str],
        on_frame: OnFrame,
        on_connect: Callable[[], None],
    ) -> None:
        self.problem: str | None = "not yet connected to the broker"
        self._addresses = addresses
        self._login = login
        self._filters = filters
        self._on_frame = on_frame
        self._on_connect = on_connect
        self._client: Client | None = None
        self._fault = Fault(log)

    @property
    def connected(self) -> bool:
        return self._client is not None

    def send(self, topic: str, frame: bytes) -> None:
        """Without a connection the frame is lost, as it might be with one."""
        if self._client:
            self._client.send(topic, frame)

    async def drain(self) -> None:
        if self._client:
            await self._client.drain()

    def check(self, patience_seconds: float) -> None:
        """The peer is slow to answer: find out whether the connection has died silently."""
        if self._client:
            self._client.check(patience_seconds)

    async def run(self, on_stop: Callable[[], None]) -> None:
        """When cancelled, calls `on_stop` while frames can still be sent."""
        loop = asyncio.get_running_loop()
        # Failing to reach the broker costs no payload, so it is tried often. Being turned away costs a handshake.
        unreachable, turned_away = Backoff(0.2, 2.5), Backoff(0.2, 60.0)
        quiet_until = loop.time() + _GRACE_SECONDS
        for address in itertools.cycle(self._addresses):
            try:
                async with connect(address, self._login, self._filters, self._on_frame) as client:
                    connected_at = loop.time()
                    error = await self._hold(address, client, on_stop)
            except LinkError as failure:
                self.problem = f"cannot connect to the broker at {address}: {failure}"
                if failure.refused or loop.time() >= quiet_until:
                    self._fault.report(self.problem)
                await asyncio.sleep((turned_away if failure.refused else unreachable).next())
                continue
            self.problem = f"lost the broker at {address}: {error}"
            self._fault.report(self.problem)
            unreachable.reset()
            if loop.time() - connected_at > _STEADY_SECONDS:
                turned_away.reset()
            await asyncio.sleep(turned_away.next())

    async def _hold(self, address: BrokerAddress, client: Client, on_stop: Callable[[], None]) -> LinkError:
        self._client, self.problem = client, None
        try:
            self._fault.clear(f"connected to the broker at {address} again")
            log.debug("connected to the broker at %s", address)
            self._on_connect()
            return await client.ended()
        except asyncio.CancelledError:
            on_stop()
            raise
        finally:
            self._client = None
