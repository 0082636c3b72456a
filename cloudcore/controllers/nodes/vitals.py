"""The vitals: a summary of a node, which the replica that serves it writes to an annotation on its Lease.

So any replica, and any command with a kubeconfig, can see the whole fleet. The format is stored: fields may
only be added, each with a default. Times are by the cloud's clock, in seconds since 1970.
"""

import time
from collections.abc import Iterable

import msgspec

from cloudcore.controllers.nodes.traffic import Traffic
from cloudcore.kube.node_budget import Period
from proto.json_struct import Json, JsonStruct

LEASE_NAMESPACE = "kube-node-lease"
VITALS_ANNOTATION = "kubetether.io/vitals"


class PendingObject(JsonStruct, frozen=True):
    kind: str
    namespace: str
    name: str
    since: int
    removal: bool = False
    refusal: str = ""
    unsent_bytes: int | None = None  # of a large object that travels in parts


class PendingRemovals(JsonStruct, frozen=True):
    """What a resume would delete from the node."""

    count: int
    names: tuple[str, ...] = ()
    partial: bool = False  # the node stores a kind that could not be compared


class FrozenObjects(JsonStruct, frozen=True):
    """The objects that the node keeps as they are, without updates."""

    count: int  # of those that the node is known to store
    names: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()  # those that cloudcore cannot read


class Vitals(JsonStruct, frozen=True):
    format: int
    written_at: int
    connected: bool = False
    last_contact: int | None = None
    replica: str = ""
    agent: str = ""
    # `in_step` (a stored name) counts the objects in sync. It and `pending` are None while the store's
    # content is unknown.
    in_step: int | None = None
    pending: int | None = None
    oldest_pending: tuple[PendingObject, ...] = ()
    day: str = ""  # in UTC, such as 2026-01-31: the day and month of all counts of bytes
    bytes_today: int = 0  # these two are MQTT bytes
    bytes_this_month: int = 0
    lag_seconds: float = 0.0  # of the slowest delivery since the last write
    outbox: int | None = None
    last_error: str = ""
    last_error_at: int | None = None
    clock_skew_seconds: int = 0
    certificate_expires: int | None = None
    work: tuple[str, ...] = ()  # such as "Pipeline tidy"
    failing: bool = False  # the store cannot be written, or an object is refused
    counted_at: int | None = None  # set if the counts date from this time, before a restart
    pause: str = ""  # the UID of the pause that these were measured in
    removals: PendingRemovals | None = None  # only in a pause, once the store is compared
    unnamed_work: int = 0  # how many more work items there are than `work` lists
    frozen: FrozenObjects | None = None  # such objects count as neither in sync nor pending
    ip_bytes_today: Traffic = Traffic()
    ip_bytes_this_month: Traffic = Traffic()
    heartbeat_seconds: int | None = None  # of its latest session
    waiting_transfer_bytes: int = 0  # IP bytes of the largest transfer that waits for the node's budget
    pulls_directly: bool | None = None  # in its latest session, it took no images over the link
    # The sizes of the images that its jobs pulled from registries. They are no part of the IP bytes.
    direct_bytes_today: int = 0
    direct_bytes_this_month: int = 0
    # By running work item: how many of its images those two include.
    counted_pulls: dict[str, int] = msgspec.field(default_factory=dict)

    def ip_bytes_in(self, period: Period) -> Traffic:
        return self.ip_bytes_today if period == "day" else self.ip_bytes_this_month


def read_vitals(lease: Json) -> Vitals | None:
    text = (lease["metadata"].get("annotations") or {}).get(VITALS_ANNOTATION, "")
    try:
        vitals = msgspec.json.decode(text, type=Vitals)
    except (ValueError, RecursionError):
        return None
    if vitals.ip_bytes_this_month.total or not vitals.bytes_this_month:
        return vitals
    # Release 0.1.0 wrote them. Its MQTT bytes are the least that the link has cost.
    today, month = (Traffic(count, unknown=count) for count in (vitals.bytes_today, vitals.bytes_this_month))
    return msgspec.structs.replace(vitals, ip_bytes_today=today, ip_bytes_this_month=month)


def vitals_by_uid(leases: Iterable[Json]) -> dict[str, Vitals]:
    """By the Node's UID, since a Lease may outlive its Node, and another may take the name."""
    return {
        owner["uid"]: vitals
        for lease in leases
        if (vitals := read_vitals(lease))
        for owner in lease["metadata"].get("ownerReferences") or ()
    }


def utc_day(now: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(now))


def as_of(vitals: Vitals, now: float) -> Vitals:
    """The vitals with the byte counts of an earlier day or month reset to 0."""
    today = utc_day(now)
    if vitals.day == today:
        return vitals
    if vitals.day[:7] != today[:7]:
        vitals = msgspec.structs.replace(
            vitals, bytes_this_month=0, ip_bytes_this_month=Traffic(), direct_bytes_this_month=0
        )
    return msgspec.structs.replace(
        vitals, day=today, bytes_today=0, ip_bytes_today=Traffic(), direct_bytes_today=0
    )
