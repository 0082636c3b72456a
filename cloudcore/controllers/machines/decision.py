"""Decides the next write for one machine. No I/O and no clock.

The controller makes that one write and asks again, so cloudcore may crash between any two writes.
"""

import hashlib
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec.structs import replace

from cloudcore.controllers.annotations import RECORD_ANNOTATION
from cloudcore.controllers.machines.machine import (
    FINALIZER,
    AppliedRecord,
    LastFailure,
    Machine,
    MachinePhase,
    MachineState,
    Operation,
    OperationFailure,
    OperationKind,
)
from cloudcore.controllers.machines.spec import ListName, MachineSpec

_LISTS: dict[OperationKind, tuple[ListName, ...]] = {
    OperationKind.CREATE: ("create", "verify"),
    OperationKind.UPDATE: ("update", "verify"),
    OperationKind.ROLLBACK: ("update",),
    OperationKind.DELETE: ("delete",),
}
_PHASES = {
    OperationKind.CREATE: MachinePhase.PROVISIONING,
    OperationKind.UPDATE: MachinePhase.UPDATING,
    OperationKind.ROLLBACK: MachinePhase.UPDATING,
    OperationKind.DELETE: MachinePhase.DELETING,
}


class DeviceIdentity(NamedTuple):
    """The device that has the machine's name now.

    `device` is its Node's UID and its key's fingerprint, and is empty while there is no such edge Node.
    `store` is the id of its store, and is empty while it is offline.
    """

    device: str = ""
    store: str = ""


class StageOutcome(NamedTuple):
    """The outcome of the operation's current stage."""

    failure: OperationFailure | None = None
    ran_nothing: bool = False


class FinalizerChange(Enum):
    ADD = auto()
    REMOVE = auto()


class DesiredStatus(NamedTuple):
    """What the status should say."""

    state: MachineState
    phase: MachinePhase
    reason: str
    message: str = ""


NextWrite = FinalizerChange | AppliedRecord | DesiredStatus


def decide(machine: Machine, identity: DeviceIdentity, outcome: StageOutcome | None = None) -> NextWrite:
    if FINALIZER not in machine.finalizers:
        return FinalizerChange.ADD
    if machine.deleting and not identity.device:
        return FinalizerChange.REMOVE
    state = machine.state
    if identity.device and identity.device != state.device:
        state = MachineState(machine.uid, identity.device, state.operations)
    record = machine.record if isinstance(machine.record, AppliedRecord) else None
    if record and identity.device and record.device != identity.device:
        record = None
    if state.operation:
        return _continue(machine, state, state.operation, record, identity, outcome)
    if machine.deleting:
        return _delete(machine, state, record, identity)
    return _apply(machine, state, record, identity)


def _apply(
    machine: Machine, state: MachineState, record: AppliedRecord | None, identity: DeviceIdentity
) -> DesiredStatus:
    spec = machine.spec
    if isinstance(machine.record, str):
        # The device may well be in service, where `create` could do harm.
        remedy = f"repair the annotation {RECORD_ANNOTATION}, or remove it to run `create`"
        return DesiredStatus(
            state, MachinePhase.FAILED, "CorruptRecord", f"the record cannot be read; {remedy}"
        )
    if isinstance(spec, str):
        return DesiredStatus(state, MachinePhase.FAILED, "InvalidSpec", spec)
    if state.last_failure and state.last_failure.generation == machine.generation:
        return _failed_status(state, state.last_failure)
    if record is None:
        return _begin(machine, state, identity, OperationKind.CREATE, spec, {})
    if record.spec.canonical != spec.canonical or state.half_applied:
        return _begin(machine, state, identity, OperationKind.UPDATE, spec, record.spec.config)
    if not identity.device:
        return _waiting_status(machine, state, identity, MachinePhase.PROVISIONING)
    return DesiredStatus(replace(state, last_failure=None), MachinePhase.READY, "Applied")


def _delete(
    machine: Machine, state: MachineState, record: AppliedRecord | None, identity: DeviceIdentity
) -> NextWrite:
    spec = record.spec if record else state.half_applied
    if spec is None:
        return FinalizerChange.REMOVE
    if state.last_failure and state.last_failure.kind is OperationKind.DELETE:
        if state.last_failure.generation == machine.generation:
            return _failed_status(state, state.last_failure)
        if isinstance(machine.spec, str):
            return DesiredStatus(state, MachinePhase.DELETING, "InvalidSpec", machine.spec)
        spec = replace(spec, delete=machine.spec.delete, timeout_seconds=machine.spec.timeout_seconds)
    if not spec.delete:
        return FinalizerChange.REMOVE
    return _begin(machine, state, identity, OperationKind.DELETE, spec, record.spec.config if record else {})


def _begin(
    machine: Machine,
    state: MachineState,
    identity: DeviceIdentity,
    kind: OperationKind,
    spec: MachineSpec,
    previous: dict[str, Any],
) -> DesiredStatus:
    """An operation waits until the node is online, and then applies only the latest spec."""
    if not identity.store:
        return _waiting_status(machine, state, identity, _PHASES[kind])
    # The id is the same in a cluster that was restored from a backup, so the node's journal still knows the run.
    seed = f"{machine.uid} {state.device} {state.operations} {machine.generation} {kind} ".encode()
    name = hashlib.sha256(seed + spec.canonical).hexdigest()[:32]
    operation = Operation(
        kind, name, machine.generation, spec, previous, _LISTS[kind][0], store=identity.store
    )
    return _running_status(machine, replace(state, operations=state.operations + 1), operation, identity)


def _continue(
    machine: Machine,
    state: MachineState,
    operation: Operation,
    record: AppliedRecord | None,
    identity: DeviceIdentity,
    outcome: StageOutcome | None,
) -> NextWrite:
    if record and record.operation == operation.id:
        return _decide_next(machine, replace(state, last_failure=None, half_applied=None), identity)
    if not operation.store:
        return _running_status(machine, state, replace(operation, store=identity.store), identity)
    stages = len(operation.spec.stages(operation.running))
    if stages and outcome is None:
        return _running_status(machine, state, operation, identity)
    if outcome and outcome.failure:
        untouched = outcome.ran_nothing and operation.running != "verify" and operation.stage == 0
        return _fail(machine, state, operation, record, identity, outcome.failure, untouched=untouched)
    if operation.stage + 1 < stages:
        return _running_status(machine, state, replace(operation, stage=operation.stage + 1), identity)
    if operation.running != (last := _LISTS[operation.kind][-1]) and operation.spec.tasks(last):
        return _running_status(machine, state, replace(operation, running=last, stage=0), identity)
    if operation.kind is OperationKind.DELETE:
        return FinalizerChange.REMOVE
    if operation.cause:
        last_failure = LastFailure(
            OperationKind.UPDATE, operation.generation, operation.cause, rolled_back=True
        )
        return _decide_next(machine, replace(state, last_failure=last_failure, half_applied=None), identity)
    return AppliedRecord(machine.uid, operation.spec, state.device, operation.id)


def _fail(
    machine: Machine,
    state: MachineState,
    operation: Operation,
    record: AppliedRecord | None,
    identity: DeviceIdentity,
    failure: OperationFailure,
    *,
    untouched: bool,
) -> NextWrite:
    if operation.cause:
        last_failure = LastFailure(
            OperationKind.UPDATE, operation.generation, operation.cause, rollback_failure=failure
        )
        return _decide_next(machine, replace(state, last_failure=last_failure), identity)
    if not untouched and operation.kind is not OperationKind.DELETE:
        state = replace(state, half_applied=operation.spec)
        if (
            operation.kind is OperationKind.UPDATE
            and record
            and record.spec.canonical != operation.spec.canonical
        ):
            rollback = Operation(
                OperationKind.ROLLBACK,
                f"{operation.id}-rollback",
                operation.generation,
                record.spec,
                operation.spec.config,
                "update",
                store=identity.store,
                cause=failure,
            )
            return _running_status(machine, state, rollback, identity)
    last_failure = LastFailure(operation.kind, operation.generation, failure)
    return _decide_next(machine, replace(state, last_failure=last_failure), identity)


def _decide_next(machine: Machine, state: MachineState, identity: DeviceIdentity) -> NextWrite:
    return decide(machine._replace(state=replace(state, operation=None)), identity)


def _running_status(
    machine: Machine, state: MachineState, operation: Operation, identity: DeviceIdentity
) -> DesiredStatus:
    state = replace(state, operation=operation)
    phase = MachinePhase.DELETING if machine.deleting else _PHASES[operation.kind]
    if not (operation.store and identity.device):
        return _waiting_status(machine, state, identity, phase)
    if operation.cause:
        return DesiredStatus(state, phase, "RollingBack", operation.cause.message)
    return DesiredStatus(state, phase, "Running", f"`{operation.running}` was sent to the node")


def _waiting_status(
    machine: Machine, state: MachineState, identity: DeviceIdentity, phase: MachinePhase
) -> DesiredStatus:
    if identity.device:
        return DesiredStatus(state, phase, "NodeOffline", f"waiting for {machine.name} to connect")
    return DesiredStatus(state, phase, "NodeMissing", f"waiting for a device to join as {machine.name}")


def event_message(desired: DesiredStatus) -> str:
    """The status's message, without the errors of tasks."""
    state, last_failure = desired.state, desired.state.last_failure
    if last_failure and desired == _failed_status(state, last_failure):
        return _failed_status(state, last_failure, lambda failure: failure.public_message).message
    return desired.message


def _failed_status(
    state: MachineState,
    last_failure: LastFailure,
    describe: Callable[[OperationFailure], str] = lambda failure: failure.message,
) -> DesiredStatus:
    cause = describe(last_failure.failure)
    if last_failure.kind is OperationKind.DELETE:
        remedy = "edit spec.delete to run that instead, or empty it to delete the EdgeMachine without running anything"
        return DesiredStatus(state, MachinePhase.DELETING, "DeleteFailed", f"{cause}; {remedy}")
    remedy = "change the spec to try again"
    if last_failure.rolled_back:
        return DesiredStatus(state, MachinePhase.ROLLED_BACK, "RolledBack", f"{cause}; {remedy}")
    if last_failure.rollback_failure:
        message = f"{cause}; then the rollback failed: {describe(last_failure.rollback_failure)}; {remedy}"
        return DesiredStatus(state, MachinePhase.FAILED, "RollbackFailed", message)
    return DesiredStatus(state, MachinePhase.FAILED, f"{last_failure.kind}Failed", f"{cause}; {remedy}")
