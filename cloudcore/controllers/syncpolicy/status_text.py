"""Builds a policy's status from its counts and its problems. No I/O."""

from collections.abc import Sequence, Set

from cloudcore.controllers.sync_conditions import (
    NODES_LAGGING,
    OBJECT_REFUSED,
    ROLLOUT_FAILED,
    readiness_from_problems,
)
from cloudcore.controllers.syncpolicy.policy import Policy
from cloudcore.controllers.syncpolicy.rules import INVALID_DEVICE_STATUS
from cloudcore.desired.kinds import LOADING, Problem
from cloudcore.ha.policy_counts import PolicyCounts
from cloudcore.kube.conditions import Readiness, StandardCondition, set_condition, set_readiness
from proto.items import Key
from proto.json_struct import Json

STATUS_ACCEPTED = "DeviceStatusAccepted"


def build_status(
    policy: Policy,
    counts: PolicyCounts,
    last: Json,
    withheld: Problem,
    missing_rights: Sequence[Problem],
    disputed: Set[Key],
) -> Json:
    manifest, nodes = policy.manifest, len(policy.assignment.nodes)
    count = f"{counts.in_step} of {nodes} nodes are in sync"
    of_status = [*missing_rights, *_disputes(policy, disputed)]
    problems = _problems(policy, counts, of_status) or (
        [Problem(NODES_LAGGING, count)] if counts.in_step < nodes else []
    )
    reason = problems[0].reason if problems else "InSync"
    messages = [problem.message for problem in problems] or [count]
    messages += counts.holds
    if frozen := ", ".join(sorted({str(rule.kind_ref) for rule in policy.applied.frozen})):
        messages.append(f"meanwhile, the {frozen} objects that this policy had sent are frozen on the nodes")
    if unplaced := policy.placement.count_unplaced():
        messages.append(f"objects whose nodeField names no selected node, and that go nowhere: {unplaced}")
    if policy.withheld:
        messages.append(withheld.message)
    message, conditions = "; ".join(messages), (last or manifest.status).get("conditions")
    conditions = set_condition(
        conditions, "Synced", not problems, reason, message, generation=manifest.generation
    )
    conditions = _with_acceptance(policy, conditions, counts, of_status)
    readiness = (
        readiness_from_problems(problems, message)
        if problems
        else Readiness(StandardCondition.READY, reason, message)
    )
    return {
        "observedGeneration": manifest.generation,
        "digests": counts.digests,
        "objects": len(policy.assignment.keys) + len(policy.placement.selected.keys - policy.assignment.keys),
        "nodes": nodes,
        "nodesInSync": counts.in_step,
        "laggingNodes": counts.lagging,
        "conditions": set_readiness(conditions, readiness, manifest.generation),
    } | policy.applied.status()


def _disputes(policy: Policy, disputed: Set[Key]) -> list[Problem]:
    targets = policy.placement.targets
    if key := min((key for key in disputed if key in targets and targets[key].owners), default=None):
        message = f"no node owns the status of {key}: entries with `deviceStatus` differ on its node or its apiVersion"
        return [Problem(INVALID_DEVICE_STATUS, message)]
    return []


def _with_acceptance(
    policy: Policy, conditions: list[Json], counts: PolicyCounts, of_status: list[Problem]
) -> list[Json]:
    """What a device sends has a condition of its own, so that no device can make a deployment fail."""
    if not (policy.spec and any(rule.status_seconds for rule in policy.spec.rules)):
        return [condition for condition in conditions if condition["type"] != STATUS_ACCEPTED]
    problems = [
        *(problem for problem in policy.problems if problem.reason == INVALID_DEVICE_STATUS),
        *of_status,
        *(Problem("StatusRefused", cause) for cause in counts.status_refusals),
    ]
    reason = problems[0].reason if problems else "NoneRefused"
    message = "; ".join(problem.message for problem in problems)
    accepted = None if reason == LOADING else not problems
    return set_condition(
        conditions, STATUS_ACCEPTED, accepted, reason, message, generation=policy.manifest.generation
    )


def _problems(policy: Policy, counts: PolicyCounts, of_status: list[Problem]) -> list[Problem]:
    """A kind that is only loading comes last, after the problems that a person must fix."""
    invalid = [policy.manifest.spec] if isinstance(policy.manifest.spec, Problem) else []
    problems = [*invalid, *policy.problems, *of_status]
    problems += [Problem(OBJECT_REFUSED, cause) for cause in counts.refusals]
    problems += [Problem(ROLLOUT_FAILED, cause) for cause in counts.stalled_holds]
    if policy.placement.unread:
        problems.append(Problem(LOADING, "reading the nodeField of the selected objects"))
    return sorted(problems, key=lambda problem: problem.reason == LOADING)
