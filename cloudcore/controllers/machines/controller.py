"""The EdgeMachine controller: makes the writes that `decide` asks for, and sends each node its current stage.

A node is sent only what the API server has just returned. So a stage is saved before it is sent, and its
outcome before it is withdrawn. Every write names the resourceVersion that it was decided on.
"""

import msgspec

from cloudcore.controllers.annotations import NAME_ANNOTATION, RECORD_ANNOTATION
from cloudcore.controllers.jobs.controller import WorkController
from cloudcore.controllers.jobs.metrics import JOBS, declare_outcomes
from cloudcore.controllers.machines.decision import (
    DesiredStatus,
    DeviceIdentity,
    FinalizerChange,
    NextWrite,
    decide,
    event_message,
)
from cloudcore.controllers.machines.machine import (
    FINALIZER,
    AppliedRecord,
    Machine,
    MachinePhase,
    Operation,
    read_machine,
)
from cloudcore.controllers.machines.run import ITEM_PREFIX, MachineRun, run_name
from cloudcore.controllers.machines.status import status_of
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.ha.presence import DevicePresence
from cloudcore.hub.pause import PauseState
from cloudcore.kube.api import Api
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.resources import EDGE_MACHINES
from cloudcore.kube.status import write_status
from proto.json_struct import Json
from proto.messages import Report
from proto.work.runs import RUN_KIND, SCRIPT_KIND

_OUTCOMES = {
    MachinePhase.READY: "succeeded",
    MachinePhase.FAILED: "failed",
    MachinePhase.ROLLED_BACK: "rolled-back",
}


class MachineController(WorkController[Machine]):
    """The queue's keys are the names of machines, which are also those of their nodes."""

    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        pause: PauseState,
        presence: DevicePresence,
        desired: DesiredState,
        events: EventRecorder,
    ) -> None:
        super().__init__(api, EDGE_MACHINES, frozenset({SCRIPT_KIND, RUN_KIND}), nodes, desired, events)
        self._api = api
        self._pause = pause
        self._presence = presence
        self._events = events
        self._runs: dict[str, MachineRun] = {}  # by node
        self._decided_for: dict[str, DeviceIdentity] = {}  # the device of the last decision, by node
        declare_outcomes(EDGE_MACHINES.kind, _OUTCOMES.values())

    def _parse(self, obj: Json) -> Machine:
        return read_machine(obj)

    async def _restore(self) -> None:
        for machine in self._informer.objects.values():
            self._dispatch(machine.name, machine)

    def _on_object(self, old: Machine | None, new: Machine | None) -> None:
        if machine := new or old:
            self._queue.add(machine.name)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if node := new or old:
            run = self._runs.get(node.name)
            if run and self._identity(node.name).device not in ("", run.device):
                self._dispatch(node.name, None)  # another device has taken the name
            self.on_device(node.name)

    def on_pause(self) -> None:
        for name in {*self._decided_for, *self._runs, *(name for _, name in self._informer.objects)}:
            self._queue.add(name)

    def on_device(self, node: str) -> None:
        if node in self._decided_for and self._decided_for[node] != self._identity(node):
            self._queue.add(node)

    def _apply_report(self, node: str, report: Report) -> None:
        if report.kind == RUN_KIND and report.name.startswith(ITEM_PREFIX) and (run := self._runs.get(node)):
            known = run.outcome
            run.apply_report(report)
            if not known and run.outcome and (failure := run.outcome.failure):
                self._presence.note_error(node, f"EdgeMachine {node}: {failure.public_message}")
            if run.outcome:
                self._queue.add(node)

    def _identity(self, name: str) -> DeviceIdentity:
        if (node := self._nodes.edges.get(name)) is None:
            return DeviceIdentity()
        device = self._presence.devices.get(name)
        store = device.store_id if device and device.connected else ""
        return DeviceIdentity(f"{node.uid}/{node.fingerprint}", store)

    async def _reconcile(self, name: str) -> None:
        cached = self._informer.objects.get(("", name))
        if self._pause.active or (cached and self._is_idle(cached)):
            return
        # The cache may lag behind our own writes, and would then send a stage that has ended.
        obj = await self._api.find(EDGE_MACHINES.path("", name))
        machine = read_machine(obj) if obj else None
        while machine and not machine.released:
            self._dispatch(name, machine)
            if (write := self._next_write(machine)) is None:
                return
            if isinstance(write, DesiredStatus):
                machine = await self._write_status(machine, write)
            else:
                machine = await self._write_metadata(machine, write)
        self._dispatch(name, None)
        self._decided_for.pop(name, None)

    def _is_idle(self, machine: Machine) -> bool:
        if machine.released or machine.state.operation or machine.name in self._runs:
            return False
        return self._next_write(machine) is None

    def _next_write(self, machine: Machine) -> NextWrite | None:
        """None if the object is already as it should be."""
        identity = self._decided_for[machine.name] = self._identity(machine.name)
        run = self._runs.get(machine.name)
        write = decide(machine, identity, run.outcome if run else None)
        return (
            None
            if isinstance(write, DesiredStatus) and status_of(machine, write) == machine.status
            else write
        )

    def _dispatch(self, name: str, machine: Machine | None) -> None:
        """Assigns the node the stage that the machine's status names, and withdraws any other."""
        operation = self._operation_to_send(machine) if machine else None
        if run := self._runs.get(name):
            if operation and run_name(operation) == run.name:
                return
            self._runs.pop(name).withdraw()
        if machine and operation:
            self._runs[name] = MachineRun(self._desired, name, machine.state.device, operation)

    def _operation_to_send(self, machine: Machine) -> Operation | None:
        operation = machine.state.operation
        if machine.released or self._identity(machine.name).device not in ("", machine.state.device):
            return None
        return (
            operation if operation and operation.store and operation.spec.tasks(operation.running) else None
        )

    async def _write_status(self, machine: Machine, desired: DesiredStatus) -> Machine | None:
        """Returns the machine as written, or None if it no longer exists."""
        status, before = status_of(machine, desired), machine.status or {}
        written = await write_status(
            self._api, EDGE_MACHINES, "", machine.name, status, resource_version=machine.version
        )
        if written is None:
            return None
        self._record_event(machine, desired)
        changed = any(status[key] != before.get(key) for key in ("phase", "observedGeneration"))
        if changed and desired.phase in _OUTCOMES:
            JOBS.labels(EDGE_MACHINES.kind, _OUTCOMES[desired.phase]).inc()
        return read_machine(written)

    async def _write_metadata(self, machine: Machine, write: AppliedRecord | FinalizerChange) -> Machine:
        metadata: Json = {"resourceVersion": machine.version}
        others = tuple(name for name in machine.finalizers if name != FINALIZER)
        if isinstance(write, AppliedRecord):
            record = msgspec.json.encode(write).decode()
            metadata["annotations"] = {RECORD_ANNOTATION: record, NAME_ANNOTATION: machine.name}
        else:
            metadata["finalizers"] = (*others, FINALIZER) if write is FinalizerChange.ADD else others
        written = read_machine(
            await self._api.patch(EDGE_MACHINES.path("", machine.name), {"metadata": metadata})
        )
        # A write that removes the last finalizer deletes the object, and the reply shows it as it was before.
        return written._replace(finalizers=others) if write is FinalizerChange.REMOVE else written

    def _record_event(self, machine: Machine, desired: DesiredStatus) -> None:
        reference = ObjectReference(EDGE_MACHINES, "", machine.name, machine.uid)
        if desired.phase is MachinePhase.READY:
            self._events.record(
                reference, "Applied", f"generation {machine.generation} is applied", warning=False
            )
        elif (
            desired.phase in (MachinePhase.FAILED, MachinePhase.ROLLED_BACK)
            or desired.reason == "DeleteFailed"
        ):
            self._events.record(reference, desired.reason, event_message(desired))
