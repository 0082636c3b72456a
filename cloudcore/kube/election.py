"""One leader among replicas, by a Lease.

The client library's election can give two leaders. Here no wall clock counts: a rival waits until the Lease
has gone unchanged for its whole duration, and the leader stops acting sooner than that after it *sent* its
last renewal. A leader that merely lost the API server pauses, and goes on if nobody took over meanwhile.
"""

import asyncio
import hashlib
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cloudcore.kube.api import Api, ApiError, Json
from cloudcore.kube.conditions import micro_timestamp
from cloudcore.kube.resources import LEASES
from kubetether.logs import Fault

log = logging.getLogger(__name__)

_NAME = "cloudcore"
_URL_ANNOTATION = "kubetether.io/url"
_DURATION_SECONDS = 15
_TRUSTED_SECONDS = 12.0
_RENEW_SECONDS = 2.0
_POLL_SECONDS = 0.5
_CALL_SECONDS = 5.0
_RELEASE_SECONDS = 1.0


class Deposed(Exception):
    """Another replica has led since, so all that this one knows may be stale."""


def seat(host: str, port: int) -> str:
    """Names a bound port. Whoever holds it now knows that the last holder is dead, and need not wait."""
    try:
        place = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        place = os.urandom(16).hex()
    return f"{socket.gethostname()}_{hashlib.sha256(f'{place} {host} {port}'.encode()).hexdigest()[:12]}"


class Election:
    def __init__(self, api: Api, namespace: str) -> None:
        self.standing_by = False  # another replica is seen to lead
        self.leader_url: str | None = None  # where that one serves HTTPS
        self.problem: str | None = "no leader is elected yet"
        self._api = api
        self._namespace = namespace
        self._path = LEASES.path(namespace, _NAME)
        self._lease: Json = {}
        self._trusted_until = -math.inf
        self._fault = Fault(log)

    def leads(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def win(self, identity: str, url: str) -> None:
        version, unchanged_since = None, 0.0
        spec: Json = {}
        while True:
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    lease = await self._api.find(self._path)
                    # A Lease that was deleted still binds, since its holder may not have noticed.
                    if lease and lease["metadata"]["resourceVersion"] != version:
                        version, unchanged_since = lease["metadata"]["resourceVersion"], time.monotonic()
                        spec = lease.get("spec") or {}
                        self.leader_url = (lease["metadata"].get("annotations") or {}).get(_URL_ANNOTATION)
                    holder = spec.get("holderIdentity")
                    duration_seconds = spec.get("leaseDurationSeconds") or _DURATION_SECONDS
                    if (
                        holder in (None, "", identity)
                        or time.monotonic() > unchanged_since + duration_seconds
                    ):
                        await self._take(lease, identity, url)
                        return
                if not self.standing_by:
                    log.info("standing by: %s leads", holder)
                self.standing_by, self.problem = True, None
            except (ApiError, TimeoutError) as error:
                self._failed(error)
            await asyncio.sleep(_POLL_SECONDS)

    async def keep(self, on_doubt: Callable[[], None]) -> None:
        """Renew until deposed. `on_doubt` is called again and again while the Lease cannot be trusted."""
        while True:
            await asyncio.sleep(_RENEW_SECONDS if self.leads() else _POLL_SECONDS)
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    await self._renew()
            except (ApiError, TimeoutError) as error:
                if not self.leads():
                    self._failed(error)
                    on_doubt()

    async def resign(self) -> None:
        """Lets a standby take over at once. Call it only when nothing more will be sent."""
        if self.leads():
            self._trusted_until = -math.inf
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    if lease := await self._own_lease():
                        await self._api.replace(
                            self._path, lease | {"spec": lease["spec"] | {"holderIdentity": ""}}
                        )

    async def _take(self, lease: Json | None, identity: str, url: str) -> None:
        spec = {
            "holderIdentity": identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "acquireTime": micro_timestamp(),
            "leaseTransitions": ((lease or {}).get("spec") or {}).get("leaseTransitions", 0) + 1,
        }
        fresh = {"apiVersion": LEASES.api_version, "kind": LEASES.kind, "metadata": {"name": _NAME}}
        taken: Json = (lease or fresh) | {"spec": spec}
        taken["metadata"].setdefault("annotations", {})[_URL_ANNOTATION] = url
        await self._write(taken)
        self.standing_by = False

    async def _renew(self) -> None:
        try:
            await self._write(self._lease)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            # It may only be that the answer to an earlier renewal was lost.
            if (lease := await self._own_lease()) is None:
                self._trusted_until = -math.inf
                raise Deposed from None
            await self._write(lease)

    async def _own_lease(self) -> Json | None:
        lease = await self._api.find(self._path)
        term = ("holderIdentity", "acquireTime")
        return lease if lease and all(lease["spec"].get(f) == self._lease["spec"][f] for f in term) else None

    async def _write(self, lease: Json) -> None:
        sent_at, body = time.monotonic(), lease | {"spec": lease["spec"] | {"renewTime": micro_timestamp()}}
        if "resourceVersion" in lease["metadata"]:
            self._lease = await self._api.replace(self._path, body)
        else:
            self._lease = await self._api.create(LEASES.path(self._namespace), body)
        self._trusted_until, self.problem = sent_at + _TRUSTED_SECONDS, None
        self._fault.clear("the leader's Lease is held again")

    def _failed(self, error: ApiError | TimeoutError) -> None:
        if not (isinstance(error, ApiError) and error.status == 409):  # a rival was quicker
            self.problem = f"cannot hold the Lease {self._namespace}/{_NAME}: {str(error) or 'timed out'}"
            self._fault.report(self.problem)
