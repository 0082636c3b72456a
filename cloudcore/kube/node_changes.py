"""The changes to an edge Node that both a join and `NodeStatusWriter` make.

Each is made in place, on a whole Node or on a manifest for a new one. `merge_patch` gives what to send.
"""

from cloudcore.kube.node_metadata import (
    DEDICATED_ANNOTATION,
    DEFAULT_LABELS,
    DEFAULTS_ANNOTATION,
    EDGE_TAINT,
    KUBELET_ANNOTATION,
    NO_KUBELET_ANNOTATION,
    NO_KUBELET_TAINT,
    PROVIDER_ID_PREFIX,
)
from proto.json_struct import Json


def apply_defaults(node: Json) -> None:
    """Keeps the values that the Node has, and does nothing the second time."""
    metadata, spec = node["metadata"], node.setdefault("spec", {})
    if DEFAULTS_ANNOTATION not in metadata["annotations"]:
        metadata["annotations"][DEFAULTS_ANNOTATION] = "true"
        metadata["labels"] = DEFAULT_LABELS | metadata.get("labels", {})
        spec.setdefault("providerID", PROVIDER_ID_PREFIX + metadata["name"])


def apply_restrictions(node: Json) -> None:
    """Makes the rest of the Node agree with its dedicated and no-kubelet annotations."""
    annotations = node["metadata"]["annotations"]
    if DEDICATED_ANNOTATION in annotations:
        _add_taint(node, EDGE_TAINT)
    if NO_KUBELET_ANNOTATION in annotations:
        annotations.pop(KUBELET_ANNOTATION, None)
        _add_taint(node, NO_KUBELET_TAINT)


def merge_patch(old: Json, new: Json) -> Json | None:
    """None if the Nodes are equal. The patch fails with 409 unless the Node is still `old`."""
    if not (patch := _difference(old, new)):
        return None
    patch.setdefault("metadata", {})["resourceVersion"] = old["metadata"]["resourceVersion"]
    return patch


def _add_taint(node: Json, taint: Json) -> None:
    taints = node.setdefault("spec", {}).setdefault("taints", [])
    if not any(taint.items() <= other.items() for other in taints):
        taints.append(dict(taint))


def _difference(old: Json, new: Json) -> Json:
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for field, value in new.items():
        if value != (before := old.get(field)):
            nested = isinstance(value, dict) and isinstance(before, dict)
            patch[field] = _difference(old[field], value) if nested else value
    return patch
