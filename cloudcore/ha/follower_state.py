"""A replica's end of the replica link: the state that the leader needs, and the work that it sends. No I/O.

The leader has one too, for its own nodes. A change only marks its subject as dirty, and `take` reads the latest
state. A device repeats its reports in each new session but knows nothing of leaders, so the reports are kept
here and repeated to each new leader.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from cloudcore.desired.state import DesiredState
from cloudcore.ha.messages import WORK_KINDS, Presence, RevisionReport, ToFollower, ToLeader
from cloudcore.ha.policy_counts import ReplicaCounts
from cloudcore.ha.work_replication import WorkSubscriber
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.served_shards import ServedShards
from kubetether.handlers import Handlers
from proto.capabilities import Capability
from proto.items import Key
from proto.messages import Report

_MAX_UNCHECKED_REPORTS = 256  # of a node, while it is not known what work the node should hold
_MAX_UNCHECKED_BYTES = 8 << 20
_BATCH_BYTES = 4 << 20


@dataclass(slots=True)
class _DeviceRecord:
    session: object
    presence: Presence
    reports: dict[Key, Report] = field(default_factory=dict)


class FollowerState:
    def __init__(
        self, devices: DeviceRegistry, served: ServedShards, desired: DesiredState, counts: ReplicaCounts
    ) -> None:
        self.due = asyncio.Event()  # `take` has something
        self.probe_requested = Handlers[str]()  # by the leader, for this node
        self.revisions_of: Callable[[str], dict[str, RevisionReport]] = lambda _: {}
        self._devices = devices
        self._served = served
        self._desired = desired
        self._counts = counts
        self._subscriber = WorkSubscriber(desired)
        self._device_records: dict[str, _DeviceRecord] = {}
        self._shards = served.current
        self._remote = False
        self._unloaded: frozenset[str] | None = None  # the leader's frozen kinds; None without a snapshot
        self._frozen = WORK_KINDS
        self._last_question = self._last_answer = 0
        self._shards_dirty = False
        self._dirty_nodes: set[str] = set()
        self._dirty_reports: set[tuple[str, Key]] = set()
        self._dirty_counts: set[str] = set()
        desired.freeze(self._frozen, "replica link")

    @property
    def attached(self) -> bool:
        """Whether this replica has a leader's snapshot of the work, and every change since."""
        return self._unloaded is not None

    def attach(self, *, remote: bool) -> None:
        """Marks everything dirty for a new leader. A leader that is not `remote` already has the policy counts."""
        self._remote, self._last_question, self._last_answer = remote, 0, 0
        self._shards_dirty, self._dirty_nodes = True, set(self._device_records)
        self._dirty_counts = set(self._counts.own) if remote else set()
        self._repeat_reports()

    def detach(self) -> None:
        self._unloaded, self._remote = None, False
        self._update_freeze()

    def take(self) -> ToLeader:
        message, room_bytes = ToLeader(), _BATCH_BYTES
        while self._dirty_reports:
            if room_bytes <= 0:
                return message  # reports go first: a node shown as offline could be failed with its result unread
            name, key = self._dirty_reports.pop()
            report = self._device_records[name].reports[key]
            message.reports.append((name, report))
            room_bytes -= _size_bytes(report)
        message.shards = self._shards if self._shards_dirty else None
        message.nodes = {
            n: self._device_records[n].presence if n in self._device_records else None
            for n in self._dirty_nodes
        }
        message.shares = {uid: self._counts.own.get(uid) for uid in self._dirty_counts}
        message.question = self._last_question if self._last_question != self._last_answer else 0
        self._shards_dirty, self._dirty_nodes, self._dirty_counts = False, set(), set()
        self.due.clear()
        return message

    def receive(self, message: ToFollower) -> None:
        if (work := message.work) and (work.snapshot or self.attached):
            self._subscriber.apply(work)
            self._drop_withdrawn_reports(self._device_records if work.snapshot else work.nodes)
            if self._unloaded and self._unloaded - work.frozen:
                self._repeat_reports()  # a controller that has just loaded may have missed them
            self._unloaded = work.frozen
        self._last_answer = max(self._last_answer, message.answer)
        self._update_freeze()
        for name, error in message.errors:
            self._devices.failed.notify(name, error)
        for name in message.probes:
            self.probe_requested.notify(name)

    def _update_freeze(self) -> None:
        frozen = (
            WORK_KINDS
            if self._unloaded is None or self._last_question != self._last_answer
            else self._unloaded
        )
        if frozen != self._frozen:
            self._frozen = frozen
            self._desired.freeze(frozen, "replica link")
            self._drop_withdrawn_reports(self._device_records)

    def _drop_withdrawn_reports(self, names: Iterable[str]) -> None:
        for name in names:
            reports = record.reports if (record := self._device_records.get(name)) else {}
            for key in list(reports):
                if key.kind not in self._frozen and self._desired.get(name, key) is None:
                    del reports[key]
                    self._dirty_reports.discard((name, key))

    def _repeat_reports(self) -> None:
        self._dirty_reports = {
            (name, key) for name, record in self._device_records.items() for key in record.reports
        }
        self.due.set()

    def on_shards(self) -> None:
        gained, self._shards = self._served.current - self._shards, self._served.current
        if gained and self._remote:
            # The last owner may have delivered work that has not reached this replica yet, and we would
            # withdraw it. So work is frozen until the leader answers, behind all that it has sent.
            self._last_question += 1
            self._update_freeze()
        for name in [name for name in self._device_records if not self._served.serves(name)]:
            self._forget(name)
        self._shards_dirty = True
        self.due.set()

    def on_device(self, name: str) -> None:
        device, record = self._devices.by_name.get(name), self._device_records.get(name)
        if device is None or not self._served.serves(name):
            self._forget(name)
            return
        over_link = device.terms.has(Capability.IMAGES_OVER_LINK)
        presence = Presence(device.connected, device.store_id, self.revisions_of(name), over_link)
        if record is None or record.session is not device.send:
            self._forget(name)
            self._device_records[name] = _DeviceRecord(device.send, presence)
        elif record.presence != presence:
            record.presence = presence
        else:
            return
        self._mark_node(name)

    def _forget(self, name: str) -> None:
        if record := self._device_records.pop(name, None):
            self._dirty_reports.difference_update((name, key) for key in record.reports)
            self._mark_node(name)

    def _mark_node(self, name: str) -> None:
        self._dirty_nodes.add(name)
        self.due.set()

    def on_report(self, name: str, report: Report) -> None:
        key, record = Key(report.kind, "", report.name), self._device_records.get(name)
        if record is None or key.kind not in WORK_KINDS:
            return
        if self._desired.get(name, key) is None:
            kept = [report, *(other for at, other in record.reports.items() if at != key)]
            full = len(kept) > _MAX_UNCHECKED_REPORTS or sum(map(_size_bytes, kept)) > _MAX_UNCHECKED_BYTES
            if full or key.kind not in self._frozen:
                return
        record.reports[key] = report
        self._dirty_reports.add((name, key))
        self.due.set()

    def on_counts(self, uid: str) -> None:
        if self._remote:
            self._dirty_counts.add(uid)
            self.due.set()


def _size_bytes(report: Report) -> int:
    return len(report.name) + len(report.body) + len(report.refusal)
