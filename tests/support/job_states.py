"""Builds the state of a pre-pull job for tests that have no engine."""

from cloudcore.controllers.jobs.schedule import set_nodes
from cloudcore.controllers.jobs.state import NodePhase
from cloudcore.controllers.prepull.kind import PrePullKind
from cloudcore.controllers.prepull.spec import read_spec


def prepull_state(nodes, images=("app:1",), **fields):
    template = {"images": list(images), "nodeNames": list(nodes), **fields}
    options, spec = read_spec("job", {"imagePrePullTemplate": template}, {})
    state = PrePullKind.state_type(options, spec, 0.0)
    set_nodes(state, nodes)
    return state


def start(node, now=0.0):
    node.phase, node.since, node.round = NodePhase.RUNNING, now, node.round + 1
