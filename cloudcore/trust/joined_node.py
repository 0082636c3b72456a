"""What a join makes of a Node. The device chooses only its name and its platform, and a token can fix both."""

import copy

from cloudcore.kube.node_changes import apply_defaults, apply_restrictions
from cloudcore.kube.node_metadata import (
    ARCH_LABEL,
    AUTHORITY_ANNOTATION,
    DEDICATED_ANNOTATION,
    EDGE_LABEL,
    HOSTNAME_LABEL,
    KEY_ANNOTATION,
    NO_KUBELET_ANNOTATION,
    NO_KUBELET_TAINT,
    OS_LABEL,
)
from cloudcore.trust.tokens import TokenOptions
from proto.join import GO_ARCHITECTURES, GO_SYSTEMS, UNKNOWN_PLATFORM, JoinRequest
from proto.json_struct import Json
from proto.names import node_id

_MAX_LABEL_LENGTH = 63


def hostname_label(name: str) -> str:
    return name if len(name) <= _MAX_LABEL_LENGTH else node_id(name)


def joined_node(
    old: Json | None, request: JoinRequest, options: TokenOptions, fingerprint: str, authority_pin: str
) -> Json:
    """A new Node for the device, or `old` with its device replaced."""
    node = restricted_node(old or _new_node(request.node), options)
    metadata = node["metadata"]
    metadata["annotations"] |= {KEY_ANNOTATION: fingerprint, AUTHORITY_ANNOTATION: authority_pin}
    metadata["labels"] = {
        **metadata.get("labels", {}),
        OS_LABEL: request.os if request.os in GO_SYSTEMS else UNKNOWN_PLATFORM,
        ARCH_LABEL: request.arch if request.arch in GO_ARCHITECTURES else UNKNOWN_PLATFORM,
        **options.labels,
        EDGE_LABEL: "",
        HOSTNAME_LABEL: hostname_label(request.node),
    }
    apply_defaults(node)
    return node


def restricted_node(old: Json, options: TokenOptions) -> Json:
    """A copy with the token's restrictions added. No token lifts one that the Node has."""
    node = copy.deepcopy(old)
    annotations = node["metadata"]["annotations"]
    if options.dedicated:
        annotations.setdefault(DEDICATED_ANNOTATION, "true")
    if options.no_kubelet:
        annotations.setdefault(NO_KUBELET_ANNOTATION, "true")
    apply_restrictions(node)
    return node


def _new_node(name: str) -> Json:
    metadata = {"name": name, "annotations": {}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": [NO_KUBELET_TAINT]}}
