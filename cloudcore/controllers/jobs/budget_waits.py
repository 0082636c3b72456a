"""What a job, an app and a rollout say of the nodes whose images wait for their budgets. No I/O."""

from collections.abc import Mapping

from cloudcore.desired.nodes import Node
from proto.json_struct import Json

WAITING_FOR_BUDGET = "WaitingForBudget"  # a condition's reason

_NODE_PREFIX = "waiting for its budget: "
_IMAGE_REASONS = ("ContainerCreating", "ErrImagePull", "ImagePullBackOff")


def budget_wait_changed(old: Node | None, new: Node | None) -> bool:
    return (old.budget_wait if old else "") != (new.budget_wait if new else "")


def node_reason(budget_wait: str) -> str:
    return budget_wait and _NODE_PREFIX + budget_wait


def describe_waits(causes: Mapping[str, str]) -> str:
    """`causes` has a `Node.budget_wait` or a `node_reason` for each node that waits. Empty if none does."""
    if not causes:
        return ""
    first = min(causes)
    count = (
        "1 node waits for its budget" if len(causes) == 1 else f"{len(causes)} nodes wait for their budgets"
    )
    return f"{count} ({first}: {causes[first].removeprefix(_NODE_PREFIX)})"


def may_wait_for_image(pod_status: Json) -> bool:
    """A kubelet has no state for a pull in progress, so a container that it is still creating counts too."""
    first = pod_status.get("initContainerStatuses") or []
    states = [one.get("state") or {} for one in (*first, *(pod_status.get("containerStatuses") or ()))]
    reasons = {state["waiting"].get("reason") for state in states if "waiting" in state}
    is_initializing = any("running" in (one.get("state") or {}) and not one.get("ready") for one in first)
    return bool(reasons) and reasons <= {*_IMAGE_REASONS, "" if is_initializing else "PodInitializing"}
