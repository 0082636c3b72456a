"""Whether the scheduler could put an app's pod on a node, as far as labels and taints decide. No I/O."""

import msgspec

from cloudcore.controllers.pods.eviction import NOT_READY, UNREACHABLE
from cloudcore.desired.nodes import Node
from cloudcore.kube.node_metadata import EDGE_TAINT

# The pods tolerate the first. The others stay for a moment on a node that has just come online.
_IGNORED_TAINTS = (EDGE_TAINT["key"], NOT_READY, UNREACHABLE)


class _Taint(msgspec.Struct):
    key: str
    effect: str


class _Spec(msgspec.Struct):
    taints: tuple[_Taint, ...] = ()
    unschedulable: bool = False


class _Node(msgspec.Struct):
    spec: _Spec = msgspec.field(default_factory=_Spec)


_decoder = msgspec.json.Decoder(_Node)


def could_run(node: Node, selector: dict[str, str]) -> bool:
    if not (node.has_kubelet and selector.items() <= node.labels.items()):
        return False
    spec = _decoder.decode(node.item.body).spec
    return not spec.unschedulable and all(
        taint.effect == "PreferNoSchedule" or taint.key in _IGNORED_TAINTS for taint in spec.taints
    )
