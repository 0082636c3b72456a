"""A seat is the one Lease that a replica renews for all its shards. Its number is its name on the broker."""

import hashlib
import os
import socket
from pathlib import Path

from cloudcore.kube.leases import RETRY_SECONDS, Lease, Leases, Tenure, wait_at_most
from proto.names import SHARDS

READY_ANNOTATION = "kubetether.io/ready"  # the holder has had its broker and its caches, and wants shards

_NAMES = [f"cloudcore-seat-{number}" for number in range(SHARDS)]


def identity_at(host: str, port: int) -> str:
    """Names a bound port. Whoever holds it now knows that the last holder is dead, and need not wait."""
    try:
        place = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        place = os.urandom(16).hex()
    return f"{socket.gethostname()}_{hashlib.sha256(f'{place} {host} {port}'.encode()).hexdigest()[:12]}"


def taken_seats(leases: Leases) -> list[Lease]:
    """The longest held first. Clocks that differ only change who gets an odd shard."""
    seats = (seat for name in _NAMES if (seat := leases.get(name)).holder)
    return sorted(seats, key=lambda seat: (seat.acquired, seat.name))


class Seat(Tenure):
    def __init__(self, leases: Leases) -> None:
        super().__init__(leases, "the Leases are not loaded")

    async def sit(self, identity: str, url: str) -> int:
        """Takes the seat that this port had, with its shards, or else the lowest that is free."""
        leases, changed = self._leases, self._leases.signal()
        await leases.informer.loaded.wait()
        while True:
            changed.clear()
            seats = [leases.get(name) for name in _NAMES]
            own = [seat for seat in seats if seat.holder == identity]
            if choices := own or [seat for seat in seats if not leases.seconds_left(seat)]:
                if await self.take(choices[0], identity, url, resume=bool(own)):
                    return _NAMES.index(choices[0].name)
            else:
                self.problem = f"all {len(_NAMES)} seats are taken by other replicas"
            await wait_at_most(changed, RETRY_SECONDS)
