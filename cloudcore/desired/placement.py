"""The nodes that a pod or an EndpointSlice is on. No I/O."""

import sys

from proto.json_struct import Json
from proto.sync.status_overlay import POD

ENDPOINT_SLICE = "discovery.k8s.io/v1/EndpointSlice"


def node_names_of(kind: str, obj: Json) -> tuple[str, ...]:
    """Empty for any other kind."""
    if kind == POD:
        entries = [obj["spec"]]
    elif kind == ENDPOINT_SLICE:
        entries = obj.get("endpoints") or []
    else:
        return ()
    return tuple({sys.intern(name) for entry in entries if (name := entry.get("nodeName"))})
