"""Builds a rollout's status from its state and its nodes. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from cloudcore.controllers.jobs.budget_waits import WAITING_FOR_BUDGET, node_reason
from cloudcore.controllers.jobs.conditions import PAST_TOLERANCE
from cloudcore.controllers.jobs.options import is_tolerated
from cloudcore.controllers.rollouts.edits import observed_in
from cloudcore.controllers.rollouts.history import History
from cloudcore.controllers.rollouts.node_steps import NodeFacts, Timers
from cloudcore.controllers.rollouts.progress import Standing, describe_failures
from cloudcore.controllers.rollouts.snapshots import Snapshot
from cloudcore.controllers.rollouts.state import MAX_CAUSES, RolloutState, Step
from cloudcore.controllers.rollouts.status import (
    COLLECTING,
    CONFLICT,
    HistoryEntry,
    NodeState,
    ObjectStatus,
    Outcome,
    Phase,
    RolloutStatus,
    WaveStatus,
)
from cloudcore.controllers.sync_conditions import readiness_from_problems
from cloudcore.desired.kinds import Problem
from cloudcore.kube.conditions import Readiness, StandardCondition, set_condition, set_readiness
from proto.limits import KIB

_MAX_NAMES_BYTES = 256 * KIB  # for each of the two lists of nodes
_BY_STEP = {
    Step.WAITING: NodeState.WAITING,
    Step.PULLING: NodeState.PULLING,
    Step.UPDATING: NodeState.UPDATING,
    Step.HEALTHY: NodeState.HEALTHY,
    Step.REVERTING: NodeState.REVERTING,
}


class Circumstances(NamedTuple):
    """What holds a rollout up, apart from its nodes."""

    problems: Sequence[Problem] = ()
    conflict: str = ""
    is_collecting: bool = False
    is_paused: bool = False
    closed_window: str = ""
    tolerance: str = "1"
    notes: Sequence[str] = ()  # on what may be a typo
    outdated_pods: Sequence[str] = ()  # notes on pods that no revision will replace
    budget_waits: str = ""  # describes the nodes whose images wait for their budgets


def with_nodes(
    status: RolloutStatus,
    state: RolloutState,
    facts: Mapping[str, NodeFacts],
    timers: Mapping[str, Timers],
    standing: Standing,
) -> RolloutStatus:
    states = {
        node: _node_state(state, node, facts[node], timers.get(node)) for node in sorted(standing.waves)
    }
    listed = _within_size(sorted(states, key=lambda node: states[node] is not NodeState.FAILED))
    waves = [dict[str, list[str]]() for _ in range(max(standing.waves.values(), default=0))]
    for node in listed:
        waves[standing.waves[node] - 1].setdefault(states[node].value, []).append(node)
    moved = [node for node in states if state.given_to(node) != state.stable]
    revisions: dict[str, list[str]] = {}
    for node in (listed_moved := _within_size(moved)):
        revisions.setdefault(str(state.given_to(node)), []).append(node)
    waiting = ((node, timers[node].cause) for node in states if node in timers and facts[node].online)
    causes = state.failures | {node: node_reason(cause) for node, cause in standing.budget_waits.items()}
    causes |= {node: cause for node, cause in waiting if cause and node not in causes}
    refused = ((node, one.report.refusal) for node, one in facts.items() if one.report and one.online)
    troubles = (
        (node, f"pod {pod.key.name} is not Ready: {pod.trouble}")
        for node, one in facts.items()
        if states[node] is NodeState.UPDATING
        for pod in one.pods
        if pod.trouble
    )
    causes |= {node: cause for node, cause in (*troubles, *refused) if cause and node not in causes}
    counts = Counter(states.values())
    return replace(
        status,
        nodes=len(states),
        updated=sum(_has_on_disk(state, node, one, state.revision) for node, one in facts.items()),
        healthy=counts[NodeState.HEALTHY],
        failed=counts[NodeState.FAILED],
        offline=counts[NodeState.OFFLINE],
        waves=tuple(map(WaveStatus, waves)),
        node_revisions=revisions,
        causes=dict(islice(causes.items(), MAX_CAUSES)),
        truncated=len(listed) < len(states) or len(listed_moved) < len(moved),
    )


def with_objects(status: RolloutStatus, history: History, live: Snapshot) -> RolloutStatus:
    versions = observed_in(live)
    objects = (
        ObjectStatus(
            key.kind, key.name, versions.get(key, ""), history.agreeing(key, live), history.agreeing(key, {})
        )
        for key in sorted(set(live).union(*history.recent()))
    )
    return replace(status, objects=tuple(objects))


def with_revisions(status: RolloutStatus, state: RolloutState, *, is_paused: bool) -> RolloutStatus:
    phases = {Outcome.COMPLETE: Phase.COMPLETE, Outcome.ROLLED_BACK: Phase.ROLLED_BACK}
    running = Phase.PAUSED if is_paused or state.halted else Phase.PROGRESSING
    return replace(
        status,
        phase=phases.get(state.current.outcome, running).value,
        revision=state.revision,
        stable_revision=state.stable,
        wave=state.wave,
        history=tuple(
            HistoryEntry(
                one.number,
                one.created_at,
                one.outcome.value,
                one.changes,
                one.message,
                one.moved_bytes,
                one.saved_bytes,
            )
            for one in state.revisions
        ),
        request=state.answer,
    )


def with_conditions(
    status: RolloutStatus, generation: int, state: RolloutState | None, waits_for: str, around: Circumstances
) -> RolloutStatus:
    if around.problems:
        messages = [one.message for one in around.problems]
        readiness = readiness_from_problems(around.problems, "; ".join(messages))
        if state and status.phase == Phase.ROLLED_BACK and readiness.type is not StandardCondition.STALLED:
            rolled_back = _readiness(status, state, waits_for, around)
            readiness = rolled_back._replace(message="; ".join([rolled_back.message, *messages]))
        elif state and readiness.type is StandardCondition.STALLED and readiness.reason != CONFLICT:
            readiness = readiness._replace(message=f"{readiness.message}; until then no change is rolled out")
            status = (
                status if status.phase == Phase.ROLLED_BACK else replace(status, phase=Phase.PAUSED.value)
            )
    elif state is None:
        readiness = Readiness(StandardCondition.RECONCILING, "Pending", waits_for or "reading the objects")
    elif around.is_collecting:
        message = "an object was edited, and the next revision is not made yet"
        readiness = Readiness(StandardCondition.RECONCILING, COLLECTING, message)
    else:
        readiness = _readiness(status, state, waits_for, around)
    if readiness.type is StandardCondition.READY:
        readiness = readiness._replace(
            message="; ".join([readiness.message, *around.notes, *around.outdated_pods])
        )
    conditions = set_readiness(status.conditions, readiness, generation)
    reason = CONFLICT if around.conflict else "NoConflict"
    conditions = set_condition(
        conditions, CONFLICT, bool(around.conflict), reason, around.conflict, generation=generation
    )
    return replace(status, observed_generation=generation, conditions=conditions)


def _readiness(
    status: RolloutStatus, state: RolloutState, waits_for: str, around: Circumstances
) -> Readiness:
    revision, reconciling = f"revision {state.revision}", StandardCondition.RECONCILING
    counts = f"{status.healthy} of {status.nodes} nodes are healthy"
    counts += "".join(
        f", {count} {word}"
        for count, word in ((status.failed, "failed"), (status.offline, "offline"))
        if count
    )
    counts += around.budget_waits and f"; {around.budget_waits}"
    reverting = sum(record.step is Step.REVERTING for record in state.nodes.values())
    not_back = f"; nodes that are not back yet: {reverting}" if reverting else ""
    if status.phase == Phase.COMPLETE:
        message = f"{revision} is stable: {counts}"
        if not is_tolerated(around.tolerance, status.failed, status.nodes):
            return Readiness(
                StandardCondition.STALLED, "NodesFailed", f"{message}, {PAST_TOLERANCE}{not_back}"
            )
        if any(NodeState.REVERTING in wave.nodes for wave in status.waves):  # those that are online
            return Readiness(reconciling, NodeState.REVERTING.value, message + not_back)
        if around.budget_waits:
            return Readiness(reconciling, WAITING_FOR_BUDGET, message + not_back)
        return Readiness(StandardCondition.READY, Phase.COMPLETE.value, message + not_back)
    if status.phase == Phase.ROLLED_BACK:
        message = f"{revision} is rolled back to revision {state.stable}: {state.current.message}"
        return Readiness(StandardCondition.STALLED, Phase.ROLLED_BACK.value, message + not_back)
    if state.halted:
        return Readiness(
            StandardCondition.STALLED, "Failed", f"{revision} is paused: {describe_failures(state)}"
        )
    place = f"{revision}, wave {state.wave}"
    if around.is_paused:
        return Readiness(reconciling, Phase.PAUSED.value, f"{place} is paused: {counts}")
    if around.closed_window:
        return Readiness(
            reconciling, "Waiting", f"{place} waits for the window {around.closed_window}: {counts}"
        )
    if waits_for:
        return Readiness(reconciling, "Waiting", f"{place} waits, because {waits_for}")
    return Readiness(reconciling, Phase.PROGRESSING.value, f"{place}: {counts}")


def _node_state(state: RolloutState, node: str, facts: NodeFacts, timers: Timers | None) -> NodeState:
    record = state.nodes.get(node)
    is_current = record is not None and record.goal == state.revision
    if node in state.failures and (is_current or not state.in_progress):
        return NodeState.FAILED
    if record and is_current and record.step is Step.HEALTHY:
        return NodeState.HEALTHY
    if facts.online is False:
        return NodeState.OFFLINE
    if record and (is_current or not state.in_progress):
        if record.step is Step.UPDATING and timers and timers.soaked_seconds is not None:
            return NodeState.SOAKING if facts.pods or timers.cause else NodeState.HEALTHY
        return _BY_STEP[record.step]
    if state.revision != state.stable:
        return NodeState.REVERTED if node in state.waves and not state.in_progress else NodeState.WAITING
    if facts.report and facts.report.refusal:
        return NodeState.FAILED
    is_healthy = _has_on_disk(state, node, facts, state.stable) and not any(pod.trouble for pod in facts.pods)
    return NodeState.HEALTHY if is_healthy else NodeState.UPDATING


def _has_on_disk(state: RolloutState, node: str, facts: NodeFacts, revision: int) -> bool:
    if not facts.holds_objects and node not in state.nodes:
        return revision == state.stable
    return facts.report is not None and facts.report.revision == revision and facts.report.on_disk


def _within_size(names: Sequence[str]) -> Sequence[str]:
    room_bytes = _MAX_NAMES_BYTES
    for count, name in enumerate(names):
        if (room_bytes := room_bytes - len(name) - 3) < 0:
            return names[:count]
    return names
