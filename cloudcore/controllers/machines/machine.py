"""An EdgeMachine as it is stored in the cluster. cloudcore keeps no other state for it.

The applied record, an annotation, has the spec that was last applied successfully. The state, in the status,
has the running operation and the last failure. Both name the object's UID and the device, and are ignored
for any other. Both are stored, so a field that was renamed keeps its stored `name`.
"""

from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from cloudcore.controllers.annotations import NAME_ANNOTATION, RECORD_ANNOTATION
from cloudcore.controllers.machines.spec import ListName, MachineSpec, read_spec
from kubetether.logs import printable
from proto.json_struct import Json, JsonStruct
from proto.limits import KIB

FINALIZER = "kubetether.io/machine"

_MAX_ANNOTATIONS_BYTES = 256 * KIB  # the API server's limit, for all of an object's together
_RECORD_OVERHEAD_BYTES = KIB


class MachinePhase(StrEnum):
    PROVISIONING = "Provisioning"
    UPDATING = "Updating"
    READY = "Ready"
    ROLLED_BACK = "RolledBack"
    FAILED = "Failed"
    DELETING = "Deleting"


class OperationKind(StrEnum):
    CREATE = "Create"
    UPDATE = "Update"
    ROLLBACK = "Rollback"
    DELETE = "Delete"


class AppliedRecord(JsonStruct, frozen=True):
    uid: str
    spec: MachineSpec
    device: str = ""  # the Node's UID and its key's fingerprint
    operation: str = ""  # the id of the operation that applied it


class OperationFailure(JsonStruct, frozen=True):
    message: str
    task: str = ""
    path: str = ""
    rc: int | None = None
    stdout: str = ""
    stderr: str = ""

    @property
    def public_message(self) -> str:
        """For Events and the node's Lease. A task's error can quote rendered values, so only its path is given."""
        return f"{self.path} failed (see the EdgeMachine's status)" if self.path else self.message


class Operation(JsonStruct, frozen=True):
    """An operation is at `stage` of the task list `running`. It is not sent until it has a `store`."""

    kind: OperationKind
    id: str
    generation: int
    spec: MachineSpec
    previous: dict[str, Any]
    running: ListName
    stage: int = 0
    store: str = ""
    cause: OperationFailure | None = None  # for a rollback, the failure that caused it


class LastFailure(JsonStruct, frozen=True):
    """How the last operation failed. It is not tried again while the object has this generation."""

    kind: OperationKind
    generation: int
    failure: OperationFailure
    rolled_back: bool = False
    rollback_failure: OperationFailure | None = None


class MachineState(JsonStruct, frozen=True):
    uid: str = ""
    device: str = ""
    operations: int = 0  # how many have begun
    operation: Operation | None = None
    last_failure: LastFailure | None = msgspec.field(default=None, name="setback")
    half_applied: MachineSpec | None = None  # a spec that failed partway and was not rolled back


class Machine(NamedTuple):
    name: str
    uid: str
    generation: int
    spec: MachineSpec | str  # or why it cannot be run
    record: AppliedRecord | str | None = None  # or why it cannot be read
    state: MachineState = MachineState()
    deleting: bool = False
    finalizers: tuple[str, ...] = ()
    version: str = ""
    status: Json | None = None

    @property
    def released(self) -> bool:
        """Whether the object is being deleted and no longer has our finalizer."""
        return self.deleting and FINALIZER not in self.finalizers


def read_machine(obj: Json) -> Machine:
    metadata, status = obj["metadata"], obj.get("status") or {}
    uid, annotations = metadata["uid"], metadata.get("annotations") or {}
    return Machine(
        metadata["name"],
        uid,
        metadata["generation"],
        _read_spec(obj.get("spec") or {}, annotations),
        _read_record(annotations.get(RECORD_ANNOTATION), uid),
        _read_state(status.get("state", ""), uid),
        "deletionTimestamp" in metadata,
        tuple(metadata.get("finalizers") or ()),
        metadata["resourceVersion"],
        status,
    )


def _read_spec(raw: Json, annotations: dict[str, str]) -> MachineSpec | str:
    try:
        spec = read_spec(raw)
    except ValueError as error:
        return printable(str(error), 1000)
    taken = sum(
        len(f"{name}{text}".encode())
        for name, text in annotations.items()
        if name not in (RECORD_ANNOTATION, NAME_ANNOTATION)
    )
    if taken + len(spec.canonical) + _RECORD_OVERHEAD_BYTES > _MAX_ANNOTATIONS_BYTES:
        return (
            f"other annotations take {taken} bytes, which leaves no room to record the spec; "
            "`kubectl apply --server-side` keeps no copy there"
        )
    return spec


def _read_record(text: str | None, uid: str) -> AppliedRecord | str | None:
    if text is None:
        return None
    try:
        raw = msgspec.json.decode(text, type=Json)
        if isinstance(raw.get("uid"), str) and raw["uid"] != uid:
            return None
        record = msgspec.convert(raw, AppliedRecord)
        read_spec(raw["spec"])
    except (ValueError, RecursionError) as error:
        return printable(str(error), 300)
    return record


def _read_state(text: str, uid: str) -> MachineState:
    try:
        state = msgspec.json.decode(text, type=MachineState)
    except (ValueError, RecursionError):
        return MachineState(uid)
    return state if state.uid == uid else MachineState(uid)
