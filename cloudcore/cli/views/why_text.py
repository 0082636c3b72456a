"""The text of `cloudcore why`. The strings of an `Explanation` are fixed by `-o json`, and are reworded here."""

from collections.abc import Iterator

from cloudcore.cli.views.explanation import BY_RECEIPT, KUBELET, OWN_NODE, WOULD_ASSIGN, Explanation
from cloudcore.kube.resources import DAEMON_SETS
from proto.items import Key

_NO_REASON = "no pin, policy or pod selects this object for this node"
_ONLY_PODS = "a node needs only a DaemonSet's pod, and no pin or policy selects the DaemonSet itself"
_REASONS = {
    KUBELET: "the node's kubelet needs it",
    OWN_NODE: "every edge node stores its own Node object",
}
# By the kind that a reason begins with.
_PREDICATES = {
    "ObjectSync": "pins it",
    "ClusterObjectSync": "pins it",
    "SyncPolicy": "selects it",
    "ClusterSyncPolicy": "selects it",
    "Pod": "is bound to the node and needs it",
}


def explanation_lines(key: Key, node: str, explanation: Explanation) -> Iterator[str]:
    if explanation.reasons:
        yield f"{key} is assigned to {node} because:"
        yield from (f"  {_reason(reason, key)}" for reason in explanation.reasons)
    else:
        yield f"{key} is not assigned to {node}:"
        causes = explanation.obstacles or [_ONLY_PODS if key.kind == DAEMON_SETS.item_kind else _NO_REASON]
        yield from (f"  {cause}" for cause in causes)
    if explanation.frozen:
        yield "Frozen, so the node keeps whatever version it has, and gets no update:"
        yield from (f"  {cause}" for cause in explanation.frozen)
    if rollout := explanation.rollout:
        yield f"Rollout: the node is given {rollout.as_text()}"
        if rollout.held:
            yield f"  The {explanation.held_change} is {rollout.hold}"
    if explanation.delivery:
        state = {True: "In sync", False: "Out of date", None: "Not known"}[explanation.current]
        state = "In sync for now" if explanation.frozen and explanation.current else state
        state = "Held" if rollout and rollout.held and explanation.reasons else state
        yield f"{state}: {explanation.delivery.replace(BY_RECEIPT, 'the ObjectSync shows that', 1)}"
    yield from (f"Warning: {warning}" for warning in explanation.warnings)
    misses = explanation.near_misses
    yield from (f"Warning: {source}: {cause}" for source, cause in misses if source in explanation.reasons)
    if others := [miss for miss in misses if miss.source not in explanation.reasons]:
        yield "Candidates that do not assign it:"
        for source, cause in others:
            subject = "the node's kubelet" if source == KUBELET else source
            text = (
                "it would assign the object, except for the problem above" if cause == WOULD_ASSIGN else cause
            )
            yield f"  {subject}: {text}"
    yield from (f"Not checked: {cause}" for cause in explanation.unchecked)


def _reason(reason: str, key: Key) -> str:
    if f"v1/{reason}" == str(key) and key.kind == "v1/Pod":
        return "the pod is bound to the node"
    return _REASONS.get(reason) or f"{reason} {_PREDICATES[reason.partition(' ')[0]]}"
