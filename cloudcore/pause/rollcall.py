"""Which replicas may still be sending. No I/O, and no clock but the caller's.

A replica sends only while it renews a Lease. So one that has not confirmed a pause is known to be silent
once each of its Leases has gone unchanged for its whole duration.
"""

from collections.abc import Iterable, Set

from cloudcore.kube.api import Json

_OURS = "cloudcore"  # how our Leases' names start; others may share the namespace
_DEFAULT_SECONDS = 15


class RollCall:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, float]] = {}  # by Lease: its version, and when that was first seen

    def awaited(self, leases: Iterable[Json], confirmed: Set[str], now: float) -> set[str]:
        holders = set()
        for lease in leases:
            name, version = lease["metadata"]["name"], lease["metadata"]["resourceVersion"]
            spec = lease.get("spec") or {}
            if not name.startswith(_OURS) or not (holder := spec.get("holderIdentity")):
                continue
            if name not in self._seen or self._seen[name][0] != version:
                self._seen[name] = version, now
            if now <= self._seen[name][1] + (spec.get("leaseDurationSeconds") or _DEFAULT_SECONDS):
                holders.add(holder)
        return holders - confirmed
