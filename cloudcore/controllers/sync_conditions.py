"""The standard conditions of policies and pins. No I/O."""

from collections.abc import Sequence

from cloudcore.desired.kind_source import FORBIDDEN
from cloudcore.desired.kinds import LOADING, UNREADABLE, Problem
from cloudcore.kube.conditions import Readiness, StandardCondition

STATUS_DELAY_SECONDS = 1  # changes are batched for this long before a status is computed

NODES_LAGGING = "NodesLagging"
OBJECT_REFUSED = "ObjectRefused"
ROLLOUT_FAILED = "RolloutFailed"

# These can clear without an edit of the object. A missing permission may arrive a moment later in the same
# Helm release.
_TRANSIENT_REASONS = (NODES_LAGGING, LOADING, UNREADABLE, FORBIDDEN)


def readiness_from_problems(problems: Sequence[Problem], message: str) -> Readiness:
    """Stalled if any problem needs a person to act, and otherwise Reconciling. There must be at least one."""
    if permanent := [problem for problem in problems if problem.reason not in _TRANSIENT_REASONS]:
        return Readiness(StandardCondition.STALLED, permanent[0].reason, message)
    return Readiness(StandardCondition.RECONCILING, problems[0].reason, message)
