"""Takes the statuses that nodes send of the objects that they own, and writes them.

Ownership and the UID are checked when a status arrives, and again for the version that the write replaces. The
write names that version, so it cannot reach an object that has moved or was created again meanwhile.

The queue's keys are nodes, and a run writes one status, so a node that has used its ration delays only itself. A
status is kept only in memory. If this process dies, the node's next session finds that the cloud's copy differs.
"""

import time

from cloudcore.controllers.devicestatus.echoes import EchoFilter
from cloudcore.controllers.devicestatus.reports import Report, SessionReports
from cloudcore.controllers.pods.status_backlog import StatusRation
from cloudcore.controllers.syncpolicy.owners import StatusOwners
from cloudcore.controllers.syncpolicy.status_rights import StatusRights
from cloudcore.desired.state import DesiredState
from cloudcore.hub.change_queue import ChangeQueue
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.status import write_status
from kubetether.logs import printable
from proto.compression import decompress
from proto.items import Item, Key, is_frozen
from proto.messages import ObjectStatus, StatusAnswer
from proto.sync.device_status import MAX_DEVICE_STATUS_BYTES, decode_status

_NOT_THE_OWNER = "the node does not own the status of an object of that name and UID"
_REJECTED = (400, 403, 413, 422)  # by the schema, by admission, or for the size


class DeviceStatusWriter:
    def __init__(
        self,
        api: Api,
        devices: DeviceRegistry,
        served: ServedShards,
        desired: DesiredState,
        changes: ChangeQueue,
        owners: StatusOwners,
        rights: StatusRights,
        events: EventRecorder,
    ) -> None:
        self._api = api
        self._devices = devices
        self._served = served
        self._desired = desired
        self._changes = changes
        self._owners = owners
        self._rights = rights
        self._events = events
        self._echoes = EchoFilter(desired)
        self._sessions: dict[str, SessionReports] = {}
        self._rations: dict[str, StatusRation] = {}  # these outlive the sessions
        self._queue = WorkQueue("device status", self._reconcile, workers=8, per_second=400)

    async def run(self) -> None:
        await self._queue.run()

    def on_status(self, node: str, message: ObjectStatus) -> None:
        if (session := self._sessions.get(node)) is None:
            session = self._sessions[node] = SessionReports(self._devices.by_name[node].send)
        report = (
            self._start_report(node, session, message)
            if message.kind
            else session.by_number.get(message.number)
        )
        if report is None:
            return  # a delta that was on its way when its object was dropped, or an object that is not the node's
        try:
            base = None if message.kind else report.status
            report.status = decompress(message.data, base, max_bytes=MAX_DEVICE_STATUS_BYTES)
        except ValueError as error:
            self._drop(node, session, report, f"the status cannot be unpacked: {error}")
            return
        session.unwritten[report] = None
        self._queue.add(node, self._rations.setdefault(node, StatusRation()).wait_seconds(time.monotonic()))

    def on_owned_item(self, key: Key, former_node: str) -> None:
        """An object has changed whose status that node has owned so far."""
        session = self._sessions.get(former_node)
        if session and (report := session.by_key.get(key)):
            if self._owners.find(former_node, key, report.uid):
                self._echoes.on_item(key)
            else:
                self._drop(former_node, session, report, "")

    def on_device(self, node: str) -> None:
        """In a new session, the node sends again whatever differs from the cloud's copy."""
        session, device = self._sessions.get(node), self._devices.by_name.get(node)
        if session and (device is None or device.send is not session.send):
            del self._sessions[node]
            for report in list(session.by_key.values()):
                self._remove(node, session, report)
        if device is None:
            self._rations.pop(node, None)

    def _start_report(self, node: str, session: SessionReports, message: ObjectStatus) -> Report | None:
        key = Key(message.kind, message.namespace, message.name)
        for former in {session.by_number.get(message.number), session.by_key.get(key)}:
            if former:
                self._remove(node, session, former)
        if self._owners.find(node, key, message.uid) is None:
            # While its kind is being listed, the node's own object cannot be told from any other.
            refusal = "" if is_frozen(key.kind, self._desired.frozen) else _NOT_THE_OWNER
            session.send(StatusAnswer(message.number, refusal, is_dropped=True))
            return None
        session.add(report := Report(message.number, key, message.uid, b""))
        return report

    def _drop(self, node: str, session: SessionReports, report: Report, refusal: str) -> None:
        self._remove(node, session, report)
        session.send(StatusAnswer(report.number, refusal, is_dropped=True))

    def _remove(self, node: str, session: SessionReports, report: Report) -> None:
        session.remove(report)
        self._echoes.forget(report.key)
        self._owners.set_refusal(node, report.key, "")

    async def _reconcile(self, node: str) -> None:
        session = self._sessions.get(node)
        if session is None or not session.unwritten or not self._served.serves(node):
            return
        ration = self._rations[node]
        if not ration.wait_seconds(time.monotonic()):
            report = session.next_unwritten()
            try:
                await self._apply(node, session, report, ration)
            except ApiError:
                ration.failures += 1
                if ration.failures < len(
                    session.unwritten
                ):  # the others do not wait for the queue's back-off
                    self._queue.add(node)
                raise
            ration.failures = 0
        if session.unwritten:
            self._queue.add(node, ration.wait_seconds(time.monotonic()))

    async def _apply(self, node: str, session: SessionReports, report: Report, ration: StatusRation) -> None:
        if (item := self._owners.find(node, report.key, report.uid)) is None:
            self._drop(node, session, report, "")
            return
        status, resource = report.status, self._owners.resource_of(report.key)
        involved = ObjectReference(resource, report.key.namespace, report.key.name, report.uid)
        ration.charge(len(item.body) + len(status), time.monotonic())
        refusal = ""
        try:
            await self._write(node, involved, item, status)
        except ValueError as error:
            refusal = str(error)
        except ApiError as error:
            if error.status not in _REJECTED:
                raise
            refusal = error.message
            if error.status == 403 and (
                problem := await self._rights.confirm_missing(resource, involved.namespace)
            ):
                self._set_refusal(node, session, report, involved, problem.message, ration)
                raise  # it is written once the right is granted
            if error.right_missing:
                raise  # the right was granted after the write
        self._set_refusal(node, session, report, involved, refusal, ration)
        if report.status is status:
            session.unwritten.pop(report, None)

    async def _write(self, node: str, involved: ObjectReference, item: Item, text: bytes) -> None:
        """It writes even a status that the item has already, because the item may be older than the last write."""
        status, (resource, namespace, name, _) = decode_status(text), involved
        self._changes.catch_up(node)
        with self._echoes.writing(node, self._devices.sync_of(node), item) as write:
            written = await write_status(
                self._api, resource, namespace, name, status, resource_version=write.replaced_version
            )
            write.written_version = written["metadata"]["resourceVersion"] if written else ""

    def _set_refusal(
        self,
        node: str,
        session: SessionReports,
        report: Report,
        involved: ObjectReference,
        refusal: str,
        ration: StatusRation,
    ) -> None:
        refusal = printable(refusal, 600)
        if refusal == report.refusal or not session.has(report):
            return
        report.refusal = refusal
        session.send(StatusAnswer(report.number, refusal))
        message = refusal and f"the status that {node} gave for {report.key} is refused: {refusal}"
        self._owners.set_refusal(node, report.key, message)
        if refusal and ration.refusal_reports.take(time.monotonic()):
            self._events.record(involved, "StatusRefused", message)
