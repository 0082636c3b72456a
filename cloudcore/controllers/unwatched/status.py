"""The status of a policy, pin, app or rollout in a namespace that is not watched. No I/O."""

from cloudcore.kube.conditions import Readiness, StandardCondition, set_condition, set_readiness
from cloudcore.kube.resources import EDGE_APPS, EDGE_ROLLOUTS, SYNC_POLICIES, Resource
from cloudcore.kube.watch_namespaces import NOT_WATCHED, not_watched_message
from proto.json_struct import Json


def status_patch(resource: Resource, obj: Json) -> Json:
    """A merge patch, which is empty if the status needs none.

    It removes the counts, which nobody keeps up. It keeps what the kind's own controller reads after a restart.
    """
    metadata, status = obj["metadata"], obj.get("status") or {}
    generation, message = metadata["generation"], not_watched_message([metadata["namespace"]])
    conditions = status.get("conditions")
    fields: Json = {"observedGeneration": generation}
    if resource == SYNC_POLICIES:
        conditions = set_condition(conditions, "Synced", False, NOT_WATCHED, message, generation=generation)
        fields |= dict.fromkeys(("objects", "nodes", "nodesInSync", "laggingNodes"))
    elif resource == EDGE_APPS:
        fields |= {"phase": None, "reason": NOT_WATCHED, "message": message, "availableReplicas": None}
    elif resource == EDGE_ROLLOUTS:
        fields |= dict.fromkeys(("nodes", "updated", "healthy", "failed", "offline", "waves", "causes"))
    stalled = Readiness(StandardCondition.STALLED, NOT_WATCHED, message)
    fields["conditions"] = set_readiness(conditions, stalled, generation)
    return {name: value for name, value in fields.items() if status.get(name) != value}
