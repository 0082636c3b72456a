"""Each served node's bytes of today and this month: those that its Lease had, and what the hub has counted since."""

import time
from collections.abc import Mapping

from msgspec.structs import replace
from prometheus_client import Counter

from cloudcore.controllers.nodes.traffic import OBJECTS, Traffic
from cloudcore.controllers.nodes.vitals import Vitals, as_of
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.traffic import TrafficMeter
from cloudcore.kube.node_budget import Period
from proto.traffic import Cause

IP_BYTES = Counter("kubetether_ip_bytes", "Estimated IP bytes on the nodes' links.", ["cause"])

_IP_BYTES_BY_CAUSE = {cause: IP_BYTES.labels(cause) for cause in (*Cause, OBJECTS)}
_NO_BYTES = Vitals(0, 0)
_MAX_DIRECT_BYTES = 10**15  # a device can report any size


def _with_bytes_of(vitals: Vitals, source: Vitals) -> Vitals:
    return replace(
        vitals,
        day=source.day,
        bytes_today=source.bytes_today,
        bytes_this_month=source.bytes_this_month,
        ip_bytes_today=source.ip_bytes_today,
        ip_bytes_this_month=source.ip_bytes_this_month,
        direct_bytes_today=source.direct_bytes_today,
        direct_bytes_this_month=source.direct_bytes_this_month,
        counted_pulls=source.counted_pulls,
    )


def without_bytes(vitals: Vitals) -> Vitals:
    return _with_bytes_of(vitals, _NO_BYTES)


def _by_cause(traffic: Traffic) -> dict[str, int]:
    return {**traffic.objects, **{cause: count for cause in Cause if (count := getattr(traffic, cause))}}


class TrafficTotals:
    def __init__(self, meter: TrafficMeter, devices: DeviceRegistry) -> None:
        self._meter = meter
        self._devices = devices
        self._totals: dict[str, Vitals] = {}  # only the fields of bytes are set

    @property
    def nodes(self) -> Mapping[str, object]:
        return self._totals

    def restore(self, name: str, stored: Vitals) -> None:
        """Call this before the node's bytes are first read."""
        self._totals[name] = _with_bytes_of(_NO_BYTES, stored)

    def add_stored(self, name: str, stored: Vitals) -> None:
        """As `restore`, for a node whose link has been counted from 0 meanwhile."""
        since, before = self._update(name), as_of(_with_bytes_of(_NO_BYTES, stored), time.time())
        self._totals[name] = replace(
            before,
            bytes_today=before.bytes_today + since.bytes_today,
            bytes_this_month=before.bytes_this_month + since.bytes_this_month,
            ip_bytes_today=before.ip_bytes_today.plus(_by_cause(since.ip_bytes_today)),
            ip_bytes_this_month=before.ip_bytes_this_month.plus(_by_cause(since.ip_bytes_this_month)),
        )

    def forget(self, name: str) -> None:
        self._totals.pop(name, None)
        self._meter.forget(name)

    def fill_in(self, name: str, vitals: Vitals) -> Vitals:
        """The vitals with the node's present counts."""
        return _with_bytes_of(vitals, self._update(name))

    def this_month(self, name: str) -> Traffic:
        return self._update(name).ip_bytes_this_month

    def in_period(self, name: str, period: Period) -> Traffic:
        return self._update(name).ip_bytes_in(period)

    def direct_bytes(self, name: str) -> int:
        """Of this month."""
        return self._update(name).direct_bytes_this_month

    def counted_pulls(self, name: str) -> Mapping[str, int]:
        return self._totals.get(name, _NO_BYTES).counted_pulls

    def add_direct(self, name: str, size_bytes: int, counted_pulls: dict[str, int]) -> None:
        totals = self._update(name)
        self._totals[name] = replace(
            totals,
            direct_bytes_today=min(totals.direct_bytes_today + size_bytes, _MAX_DIRECT_BYTES),
            direct_bytes_this_month=min(totals.direct_bytes_this_month + size_bytes, _MAX_DIRECT_BYTES),
            counted_pulls=counted_pulls,
        )

    def _update(self, name: str) -> Vitals:
        totals = as_of(self._totals.get(name, _NO_BYTES), time.time())
        mqtt_bytes, by_cause = self._meter.take(name, final=not self._devices.is_connected(name))
        if mqtt_bytes or by_cause:
            totals = replace(
                totals,
                bytes_today=totals.bytes_today + mqtt_bytes,
                bytes_this_month=totals.bytes_this_month + mqtt_bytes,
                ip_bytes_today=totals.ip_bytes_today.plus(by_cause),
                ip_bytes_this_month=totals.ip_bytes_this_month.plus(by_cause),
            )
            for cause, count in by_cause.items():
                _IP_BYTES_BY_CAUSE[cause if isinstance(cause, Cause) else OBJECTS].inc(count)
        self._totals[name] = totals
        return totals
