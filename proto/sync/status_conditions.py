"""The custom conditions that a program on a device may put on its Node, as node-problem-detector does.

A device owns the conditions that it has created, and an annotation of the Node lists them. Both ends apply the
rules here: the edge to answer a write, and the cloud because it does not trust the edge.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Required, TypedDict

import msgspec
from msgspec import Meta

from proto.json_struct import Json
from proto.sync.status_edits import CONDITIONS, Edit

DEVICE_CONDITIONS_ANNOTATION = "kubetether.io/device-conditions"
MAX_DEVICE_CONDITIONS = 32

KUBELET_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")
CLOUDCORE_CONDITIONS = ("StoreFailing", "ObjectsRefused", "KubeletIgnored", "ClockSkew", "DuplicateIdentity")
BUDGET_CONDITION = "BudgetExhausted"

# Kubernetes taints a Node for NetworkUnavailable, and a route controller sets it.
_RESERVED = frozenset((*KUBELET_CONDITIONS, *CLOUDCORE_CONDITIONS, BUDGET_CONDITION, "NetworkUnavailable"))
_RESERVED_DOMAIN = re.compile(r"(.*\.)?(kubetether|kubernetes|k8s)\.io/", re.IGNORECASE)
_TIMES = ("lastHeartbeatTime", "lastTransitionTime")

_Type = Annotated[str, Meta(max_length=128, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_./]*\Z")]
_Time = Annotated[datetime, Meta(tz=True)] | None


class _CustomCondition(TypedDict, total=False):
    type: Required[_Type]
    status: Required[Literal["True", "False", "Unknown"]]
    reason: Annotated[str, Meta(max_length=256)]
    message: Annotated[str, Meta(max_length=2048)]
    lastHeartbeatTime: _Time
    lastTransitionTime: _Time


def read_condition(name: str, value: Any) -> Json:
    """In the form in which the API server returns it. Raises ValueError."""
    try:
        condition: Json = dict(msgspec.convert(value, _CustomCondition))
        for field in _TIMES:
            if time := condition.get(field):
                condition[field] = f"{time.astimezone(UTC).isoformat()[:19]}Z"
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(f"the condition {name[:128]} is not valid: {error}") from error
    if condition["type"] != name:
        raise ValueError("an edit of a condition names two types")
    # The first second of year 1 is Go's unset time.
    return {field: text for field, text in condition.items() if text and text != "0001-01-01T00:00:00Z"}


def owned_conditions(node: Json) -> set[str]:
    """Of the cloud's copy of a Node."""
    listed = (node["metadata"].get("annotations") or {}).get(DEVICE_CONDITIONS_ANNOTATION, "")
    return _types(node) & set(listed.split(","))


def why_not_owned(node: Json, name: str) -> str:
    """Empty if the device may write this condition to the cloud's copy of its Node."""
    if name in _RESERVED or _RESERVED_DOMAIN.match(name):
        return f"the condition {name} is reserved for Kubernetes and kubetether"
    if name in _types(node) and name not in owned_conditions(node):
        return f"the condition {name} belongs to a writer in the cloud; remove it there to set it from the device"
    return ""


def owned_after(node: Json, edits: Iterable[Edit]) -> set[str]:
    """The conditions that the device owns once these edits are written. Raises ValueError for too many."""
    before = owned_conditions(node)
    owned = set(before)
    for edit in edits:
        if edit.field == CONDITIONS:
            (owned.add if edit.value else owned.discard)(edit.name)
    if len(owned) > MAX_DEVICE_CONDITIONS and owned - before:
        raise ValueError(f"a device may set at most {MAX_DEVICE_CONDITIONS} conditions of its own")
    return owned


def _types(node: Json) -> set[str]:
    return {condition["type"] for condition in (node.get("status") or {}).get("conditions") or ()}
