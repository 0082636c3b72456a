"""Divides the shards among the replicas.

A shard's Lease names the term of a member Lease, and is written only when the shard changes owner. The shard is
free once that term is over, so one write to a member Lease frees all its shards. An expired member Lease is
cleared first. Its holder then cannot renew it, which is what makes it safe to take its shards.

Every replica computes the same spread from the same Leases, releases the shards outside its share, and acquires
the others. It owns a shard once the informer shows that, and serves it once it has relisted its caches.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence

from cloudcore.ha.leases import RETRY_SECONDS, URL_ANNOTATION, Lease, Leases
from cloudcore.ha.members import CUT_OFF, READY, MemberLease, held_member_leases, readiness_of
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.conditions import micro_timestamp
from cloudcore.kube.errors import ApiError
from kubetether.logs import WarnOnce
from kubetether.waiting import wait_at_most
from proto.names import SHARDS, shard_of_name

log = logging.getLogger(__name__)

_NAMES = [f"cloudcore-shard-{number}" for number in range(SHARDS)]
_GATHER_SECONDS = 1.0  # for the rest of a share to arrive, so that one round of lists serves for all of it
_WRITERS = 4  # each more would cost a new connection


def spread(holders: Sequence[str], eligible: Sequence[str]) -> list[str]:
    """Each shard's next owner, in even shares. It moves the fewest shards, provided that a new member is last."""
    each, odd = divmod(len(holders), len(eligible))
    room = {member: each + (rank < odd) for rank, member in enumerate(eligible)}
    kept = []
    for holder in holders:
        kept.append(holder if room.get(holder) else None)
        if kept[-1]:
            room[holder] -= 1
    takers = (member for member in eligible for _ in range(room[member]))
    return [holder or next(takers) for holder in kept]


class ShardBalancer:
    def __init__(self, leases: Leases, member: MemberLease, served: ServedShards) -> None:
        self._leases = leases
        self._member = member
        self._served = served
        self._changed = leases.change_event()
        self._owned: set[int] = set()
        self._leaving: set[int] = set()  # no longer served, and ours until the watch shows the release
        # For each shard: its Lease and whether it was free, as last seen while not ours, and since when.
        self._last_seen: dict[int, tuple[Lease, bool]] = {}
        self._released_at = dict.fromkeys(range(SHARDS), -math.inf)
        self._written: dict[str, Lease] = {}  # as they were before a write that the watch has yet to show
        self._acquired = asyncio.Event()
        self._share_owned = asyncio.Event()
        self._writers = asyncio.Semaphore(_WRITERS)
        self._has_had_share = False
        self._warnings = WarnOnce(log)

    @property
    def problem(self) -> str | None:
        """The replica is not ready until it first serves its share, which paces a rolling restart."""
        if self._has_had_share:
            return None
        return "this replica does not serve its share of the shards yet"

    def owner_url(self, node: str) -> str | None:
        """The HTTPS URL of the replica that owns the node's shard, if that is another replica."""
        term = self._leases.get(_NAMES[shard_of_name(node)]).holder
        members = (
            member
            for member in held_member_leases(self._leases)
            if member.term == term != self._member.lease.term
        )
        return next((member.annotations.get(URL_ANNOTATION) for member in members), None)

    def observe(self) -> None:
        """Reads the owners from the Leases. Call it before listing any cache: a shard that is free needs no relist."""
        terms = {member.term for member in held_member_leases(self._leases)}
        self._owned.clear()
        for shard, name in enumerate(_NAMES):
            lease = self._leases.get(name)
            if lease.holder == self._member.lease.term:
                if shard not in self._leaving:
                    self._owned.add(shard)
            else:
                self._leaving.discard(shard)
                if self._last_seen.get(shard) != (seen := (lease, lease.holder not in terms)):
                    self._last_seen[shard], self._released_at[shard] = seen, time.monotonic()

    async def run(
        self, relist: Callable[[float], Awaitable[None]], save: Callable[[], Awaitable[None]]
    ) -> None:
        """`relist` returns once every cache has been listed after the given monotonic time.

        `save` is awaited after shards are no longer served, and before another replica can take them.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._rebalance(save), name="shard leases")
            tasks.create_task(self._serve_acquired(relist), name="new shards")

    async def _rebalance(self, save: Callable[[], Awaitable[None]]) -> None:
        while True:
            self._changed.clear()
            self.observe()
            members = held_member_leases(self._leases)
            writes = self._plan(members) if self._member.lease_valid() else []
            self._serve(self._served.current & self._owned)
            if self._owned != self._served.current:
                self._acquired.set()
            await save()
            await asyncio.gather(*(self._write(*write) for write in writes))
            left_seconds = min(map(self._leases.seconds_left, members), default=0)
            await wait_at_most(self._changed, RETRY_SECONDS if writes else left_seconds or RETRY_SECONDS)

    def _plan(self, members: list[Lease]) -> list[tuple[Lease, str]]:
        """The Leases to write, each with its next holder."""
        own, terms = self._member.lease.term, [member.term for member in members]
        writes = [
            (member, "") for member in members if member.term != own and not self._leases.seconds_left(member)
        ]
        if own not in terms:  # the watch has not shown our member Lease yet, or it is lost
            return writes
        leases = [self._leases.get(name) for name in _NAMES]
        holders = [lease.holder for lease in leases]
        ready = {member.term for member in members if readiness_of(member) == READY}
        willing = (member.term for member in members if readiness_of(member) != CUT_OFF)
        # A replica that is restarting keeps its shards, and a new one gets none until it could serve them.
        eligible = [term for term in willing if term in ready or term in holders] or terms[:1]
        share = {shard for shard, term in enumerate(spread(holders, eligible)) if term == own}
        self._served.expect(frozenset(share))
        self._leaving |= self._owned - share
        self._owned &= share
        (self._share_owned.set if self._owned == share else self._share_owned.clear)()
        for shard, lease in enumerate(leases):
            if shard in self._leaving:
                writes.append((lease, ""))
            elif shard in share and (
                lease.holder not in terms or (shard in self._owned and not lease.version)
            ):
                writes.append((lease, own))
        if own in ready and share == self._served.current:
            self._has_had_share = True
        return [write for write in writes if self._written.get(write[0].name) != write[0]]

    async def _write(self, lease: Lease, holder: str) -> None:
        changes = lease.transitions + bool(holder)
        try:
            async with self._writers:
                if not self._member.lease_valid():
                    return
                await self._leases.write(
                    lease._replace(holder=holder, acquired=micro_timestamp(), transitions=changes)
                )
        except (ApiError, TimeoutError) as error:
            if isinstance(error, ApiError) and (error.gone or error.status == 409):
                self._leases.relist_after_conflict()
            else:
                self._warnings.report(f"cannot share out the shards: {str(error) or 'timed out'}")
            return
        self._written[lease.name] = lease
        self._warnings.clear("the shards are shared out again")

    async def _serve_acquired(self, relist: Callable[[float], Awaitable[None]]) -> None:
        while await self._acquired.wait():
            await wait_at_most(self._share_owned, _GATHER_SECONDS)
            self._acquired.clear()
            if acquired := self._owned - self._served.current:
                await relist(newest := max(self._released_at[shard] for shard in acquired))
                current = {shard for shard in self._owned if self._released_at[shard] <= newest}
                self._serve(self._served.current | current)
                self._changed.set()

    def _serve(self, shards: frozenset[int]) -> None:
        if shards != self._served.current:
            log.info("serving %d of %d shards", len(shards), SHARDS)
            self._served.update(shards)
