"""The Leases through which replicas coordinate, and how a replica holds one.

The client library's election can produce two leaders, so this one uses no wall clock. A rival waits until it
has seen a Lease unchanged for the whole lease duration. The holder stops acting earlier, at a renew deadline
counted from when it *sent* its last renewal. Every write names a resourceVersion, so a rival with a stale
cache gets a conflict. A holder that loses the API server stops acting, and resumes if nobody took over.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from cloudcore.kube.api import Api
from cloudcore.kube.conditions import micro_timestamp
from cloudcore.kube.errors import ApiError
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import LEASES
from cloudcore.kube.restores import is_older
from kubetether.logs import WarnOnce
from kubetether.waiting import wait_at_most
from proto.json_struct import Json

log = logging.getLogger(__name__)

URL_ANNOTATION = "kubetether.io/url"
RETRY_SECONDS = 0.5

_DURATION_SECONDS = 15
_RENEW_DEADLINE_SECONDS = 12.0
_RENEW_SECONDS = 2.0
_CALL_SECONDS = 5.0
_RELEASE_SECONDS = 1.0
_RETURN_SECONDS = 3.0  # after an outage of the API server, the holders get this long to renew


class LeaseLost(Exception):
    """Another replica has taken the Lease, so everything that this replica knows may be stale."""


class Lease(NamedTuple):
    name: str
    holder: str = ""
    acquired: str = ""
    annotations: Mapping[str, str] = {}
    transitions: int = 0
    duration_seconds: float = _DURATION_SECONDS
    uid: str = ""  # empty, with the version, if there is no such object
    version: str = ""
    seen_at: float = -math.inf  # when this process first saw this version

    @property
    def term(self) -> str:
        """Identifies one uninterrupted period in which a holder has the Lease."""
        return f"{self.name} {self.holder} {self.acquired}"


def _parse(obj: Json) -> Lease:
    metadata, spec = obj["metadata"], obj.get("spec") or {}
    return Lease(
        metadata["name"],
        spec.get("holderIdentity") or "",
        spec.get("acquireTime") or "",
        metadata.get("annotations") or {},
        spec.get("leaseTransitions") or 0,
        spec.get("leaseDurationSeconds") or _DURATION_SECONDS,
        metadata["uid"],
        metadata["resourceVersion"],
        time.monotonic(),
    )


class Leases:
    """One informer for all our Leases, so that their changes are seen in the order in which they were made."""

    def __init__(self, api: Api, namespace: str) -> None:
        self.namespace = namespace
        self.informer = Informer(
            api, LEASES, _parse, self._changed, on_state=self._state_changed, namespace=namespace
        )
        self._api = api.with_pool("replica leases")
        self._known: dict[str, Lease] = {}  # those that were asked for
        self._change_events: list[asyncio.Event] = []
        self._unreachable = False
        self._back_at = -math.inf

    def change_event(self) -> asyncio.Event:
        """A new event that is set at every change. The caller clears it."""
        self._change_events.append(asyncio.Event())
        return self._change_events[-1]

    def get(self, name: str) -> Lease:
        if name not in self._known:
            self._known[name] = self.informer.objects.get((self.namespace, name)) or Lease(name)
        return self._known[name]

    def seconds_left(self, lease: Lease) -> float:
        """The time until another replica may take the Lease."""
        if not lease.holder:
            return 0
        now = time.monotonic()
        back_at = now if self._unreachable else self._back_at
        return max(lease.seen_at + lease.duration_seconds, back_at + _RETURN_SECONDS, now) - now

    def relist_after_conflict(self) -> None:
        """Either a rival was quicker, or the informer is stale."""
        self.informer.list_again(time.monotonic() - _RENEW_SECONDS)

    def check_for_restore(self, written: Lease, found: Lease) -> None:
        """A Lease is written every few seconds, so a restore of etcd loses a renewal, whatever else it loses."""
        if is_older(found.version, written.version):
            self._api.restores.report(f"a renewal of the Lease {written.name} is gone", written.seen_at)

    async def read(self, name: str) -> Lease:
        async with asyncio.timeout(_CALL_SECONDS):
            obj = await self._api.find(LEASES.path(self.namespace, name))
        return _parse(obj) if obj else Lease(name)

    async def write(self, lease: Lease) -> Lease:
        """Raises 409 unless it is still at `lease.version`. May also raise TimeoutError."""
        metadata: Json = {"name": lease.name, "annotations": lease.annotations}
        spec = {
            "holderIdentity": lease.holder,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "acquireTime": lease.acquired or None,
            "renewTime": micro_timestamp(),
            "leaseTransitions": lease.transitions,
        }
        body = {"apiVersion": LEASES.api_version, "kind": LEASES.kind, "metadata": metadata, "spec": spec}
        async with asyncio.timeout(_CALL_SECONDS):
            if not lease.version:
                return _parse(await self._api.create(LEASES.path(self.namespace), body))
            metadata |= {"uid": lease.uid, "resourceVersion": lease.version}
            return _parse(await self._api.replace(LEASES.path(self.namespace, lease.name), body))

    def _changed(self, old: Lease | None, new: Lease | None) -> None:
        if old and not new:  # a deleted Lease still counts as held, since its holder may not have noticed
            new = old._replace(uid="", version="", seen_at=time.monotonic())
        if new and new.name in self._known:
            self._known[new.name] = new
            self._notify()

    def _state_changed(self) -> None:
        if self._unreachable and self.informer.problem is None:
            self._back_at = time.monotonic()
        self._unreachable = self.informer.problem is not None
        self._notify()

    def _notify(self) -> None:
        for change_event in self._change_events:
            change_event.set()


class LeaseHolder:
    """Acquires, renews and releases one Lease for this process."""

    def __init__(self, leases: Leases, problem: str) -> None:
        self.lease = Lease("")
        self.problem: str | None = problem
        self._leases = leases
        self._annotations: dict[str, str] = {}
        self._renew_now = asyncio.Event()
        self._valid_until = -math.inf
        self._warnings = WarnOnce(log)

    def lease_valid(self) -> bool:
        return time.monotonic() < self._valid_until

    async def take(self, lease: Lease, identity: str, url: str, *, resume: bool = False) -> bool:
        """Returns whether the Lease was acquired. With `resume`, its present term continues."""
        self._annotations = {URL_ANNOTATION: url}
        if not resume:
            lease = lease._replace(acquired=micro_timestamp(), transitions=lease.transitions + 1)
        try:
            await self._write(lease._replace(holder=identity))
        except (ApiError, TimeoutError) as error:
            if isinstance(error, ApiError) and error.status == 409:
                self._leases.relist_after_conflict()
            else:
                self._failed(lease, error)
            return False
        return True

    def annotate(self, name: str, value: str) -> None:
        self._annotations[name] = value
        self._renew_now.set()

    async def keep_renewing(self, on_expired: Callable[[], None] = lambda: None) -> None:
        """Raises LeaseLost in the end. Calls `on_expired` after each failure past the renew deadline."""
        while True:
            await wait_at_most(self._renew_now, _RENEW_SECONDS if self.lease_valid() else RETRY_SECONDS)
            self._renew_now.clear()
            try:
                await self._renew()
            except (ApiError, TimeoutError) as error:
                if not self.lease_valid():
                    self._failed(self.lease, error)
                    on_expired()

    async def release(self) -> None:
        """Lets another replica take over at once. Call it only when nothing more will be sent."""
        if self.lease_valid():
            self._valid_until = -math.inf
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    if lease := await self._own_lease():
                        await self._leases.write(lease._replace(holder=""))

    async def _renew(self) -> None:
        try:
            await self._write(self.lease)
        except ApiError as error:
            if not error.gone and error.status != 409:
                raise
            # The conflict may be with our own earlier renewal, whose reply was lost.
            if (lease := await self._own_lease()) is None:
                self._valid_until = -math.inf
                raise LeaseLost from None
            await self._write(lease)

    async def _own_lease(self) -> Lease | None:
        lease = await self._leases.read(self.lease.name)
        self._leases.check_for_restore(self.lease, lease)
        return lease if lease.term == self.lease.term else None

    async def _write(self, lease: Lease) -> None:
        sent_at = time.monotonic()
        self.lease = await self._leases.write(lease._replace(annotations=dict(self._annotations)))
        self._valid_until, self.problem = sent_at + _RENEW_DEADLINE_SECONDS, None
        self._warnings.clear(f"the Lease {lease.name} is held again")

    def _failed(self, lease: Lease, error: ApiError | TimeoutError) -> None:
        cause = str(error) or "timed out"
        self.problem = f"cannot hold the Lease {self._leases.namespace}/{lease.name}: {cause}"
        self._warnings.report(self.problem)
