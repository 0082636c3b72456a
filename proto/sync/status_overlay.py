"""The fields that a kubelet may set on its Node and its pods, and how they merge into the cloud's copy.

A kubelet status is the kubelet's whole part, never a patch, so a repeated or late one corrupts nothing. The
edge merges it to serve the object and the cloud merges it to write the object, both by the rule here. It holds
only what `status_fields` lists, and no label, because labels decide what a node is sent.
"""

from typing import Any

import msgspec

from proto.compression import compress, decompress
from proto.items import Key
from proto.json_struct import Json
from proto.limits import KIB
from proto.sync.status_fields import NodeAnnotations, NodeStatus, PodStatus
from proto.work.items import WORK_API_VERSION

NODE = "v1/Node"
POD = "v1/Pod"
ENDPOINT_SLICE = "discovery.k8s.io/v1/EndpointSlice"

# A marker that a node is sent after all its pods. Until then, the kubelet would read a partial list of pods
# as deletions.
PODS_COMPLETE = Key(f"{WORK_API_VERSION}/Pods", "", "pods")

MAX_STATUS_BYTES = 256 * KIB  # packed or not
MAX_STATUS_VALUES = 8000  # a container takes about 40, and 5 for each volume mount

NODE_ANNOTATIONS = tuple(NodeAnnotations.__annotations__)

_FIELDS = {NODE: frozenset(NodeStatus.__annotations__), POD: frozenset(PodStatus.__annotations__)}
_CONDITIONS = {
    NODE: ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready"),
    POD: (
        *("PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready"),
        *("PodResizePending", "PodResizeInProgress", "AllContainersRestarting"),
    ),
}
_DISRUPTION = "DisruptionTarget"  # a pod's condition that the kubelet shares with other components
_HEARTBEATS = ("lastHeartbeatTime", "lastProbeTime")
_EMPTY: tuple[object, ...] = (None, [], {})


class KubeletStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """`finished` means that the kubelet has stopped and deleted the pod. Annotations apply to Nodes."""

    status: Json
    finished: bool = False
    annotations: dict[str, str] = {}


class _OfNode(msgspec.Struct):
    status: NodeStatus
    annotations: NodeAnnotations = {}


class _OfPod(msgspec.Struct):
    status: PodStatus
    finished: bool = False


_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    NODE: msgspec.json.Decoder(_OfNode),
    POD: msgspec.json.Decoder(_OfPod),
}


def pack_status(kubelet_status: KubeletStatus) -> bytes:
    return compress(msgspec.json.encode(kubelet_status))


def unpack_status(kind: str, data: bytes) -> KubeletStatus:
    """Raises ValueError."""
    return read_status(kind, decompress(data, max_bytes=MAX_STATUS_BYTES))


def read_status(kind: str, text: bytes) -> KubeletStatus:
    """What a kubelet may set, of a `KubeletStatus` in JSON of at most `MAX_STATUS_BYTES`. Raises ValueError."""
    if _has_too_many_values(text):
        raise ValueError(f"the status has more than {MAX_STATUS_VALUES} values")
    try:
        fields = msgspec.structs.asdict(_DECODERS[kind].decode(text))
    except RecursionError as error:
        raise ValueError("the status is nested too deeply") from error
    return KubeletStatus(kubelet_part(kind, fields.pop("status")), **fields)


def _has_too_many_values(text: bytes) -> bool:
    """Counts without decoding: each member of a list or an object follows a comma or an opening bracket."""
    if _separators(text) <= MAX_STATUS_VALUES:
        return False
    # Those in strings do not count, since a termination message may hold anything.
    text = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
    if text.count(b'"') > 4 * MAX_STATUS_VALUES:  # a value has at most two strings, with its name
        return True
    return _separators(b"".join(text.split(b'"')[::2])) > MAX_STATUS_VALUES


def _separators(text: bytes) -> int:
    return len(text) - len(text.translate(None, b",[{"))


def has_ended(pod: Json) -> bool:
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def kubelet_part(kind: str, status: Json) -> Json:
    """The status without the fields and conditions that other components own."""
    own = {name: value for name, value in status.items() if name in _FIELDS[kind]}
    return own | {"conditions": [c for c in status.get("conditions") or () if _is_kubelets(kind, c)]}


def merge_status(kind: str, obj: Json, kubelet_status: KubeletStatus) -> Json:
    """`obj` with the kubelet's part replaced. Neither argument is changed."""
    current: Json = obj.get("status") or {}
    if kind == POD and has_ended(obj) and kubelet_status.status.get("phase") != current["phase"]:
        return obj  # an ended pod stays ended, whoever ended it
    status = kubelet_part(kind, kubelet_status.status)
    status |= {name: value for name, value in current.items() if name not in _FIELDS[kind]}
    own = {c["type"]: c for c in status["conditions"]}
    others = {c["type"]: c for c in current.get("conditions") or () if not _is_kubelets(kind, c)}
    if others.get(_DISRUPTION, {}).get("status") == "True":
        own.pop(_DISRUPTION, None)
    status["conditions"] = list((others | own).values())
    metadata, reported = obj["metadata"], kubelet_status.annotations
    if kind == NODE and (taken := {name: reported[name] for name in NODE_ANNOTATIONS if name in reported}):
        metadata = metadata | {"annotations": (metadata.get("annotations") or {}) | taken}
    return obj | {"metadata": metadata, "status": status}


def merge_endpoints(obj: Json, kubelet_status: KubeletStatus) -> Json:
    """Applies a status overlay to an EndpointSlice.

    Such an overlay never leaves the edge. Its `status` holds fields of endpoints, by pod UID.
    """
    endpoints = [
        endpoint | kubelet_status.status.get((endpoint.get("targetRef") or {}).get("uid", ""), {})
        for endpoint in obj.get("endpoints") or ()
    ]
    return obj | {"endpoints": endpoints}


def same_status(one: Json, other: Json) -> bool:
    """Whether two copies of an object have the same status and annotations.

    Heartbeats, empty fields and the order of conditions do not count.
    """
    return _same(_compared_part(one), _compared_part(other))


def _compared_part(obj: Json) -> Json:
    status = obj.get("status") or {}
    conditions = {
        condition["type"]: {name: value for name, value in condition.items() if name not in _HEARTBEATS}
        for condition in status.get("conditions") or ()
    }
    return {"status": status | {"conditions": conditions}, "annotations": obj["metadata"].get("annotations")}


def _same(one: Any, other: Any) -> bool:
    """It descends only where the two differ, so that most of a status is compared at the speed of `==`."""
    if one == other or (one in _EMPTY and other in _EMPTY):
        return True
    if type(one) is list and type(other) is list:
        return len(one) == len(other) and all(map(_same, one, other))
    one, other = ({} if value is None else value for value in (one, other))
    if type(one) is not dict or type(other) is not dict:
        return False
    return all(_same(one.get(name), other.get(name)) for name in one | other)


def _is_kubelets(kind: str, condition: Json) -> bool:
    if kind == POD and condition["type"] == _DISRUPTION:
        return condition.get("reason") == "TerminationByKubelet"
    return condition["type"] in _CONDITIONS[kind]
