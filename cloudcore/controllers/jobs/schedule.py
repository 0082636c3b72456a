"""Chooses the nodes that start next, and fails those that have timed out.

No I/O: the time and the nodes' availability are arguments.
"""

import math
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from cloudcore.controllers.jobs.budget_waits import node_reason
from cloudcore.controllers.jobs.state import JobNode, JobState, NodePhase

_JOIN_LAG_SECONDS = 2.0  # a Node made just before the job may not have reached our cache
_RETRY_SECONDS = 600.0  # in a continuous job, after a node has failed
_MIN_CLOCK_DIFFERENCE_SECONDS = 3.0  # the API server gives its time in whole seconds


class Availability(Enum):
    ONLINE = auto()
    RETURNING = auto()  # online, but the reports in its outbox may not have reached this process yet
    OFFLINE = auto()
    UNSEEN = auto()  # unknown, because its shard is moving to another replica, or its replica link is down
    MISSING = auto()  # no such edge Node


_CONNECTED = (Availability.ONLINE, Availability.RETURNING)


class Plan(NamedTuple):
    dispatch: list[str]  # the nodes to start now
    changed: bool  # the state was changed
    wake_at: float  # the next deadline


class NodeBudget(NamedTuple):
    wait: str = ""  # why images wait for it; empty if they do not
    is_enforced: bool = False  # its images come over the link, where cloudcore holds them back


def set_nodes(state: JobState[Any, Any], names: Iterable[str]) -> bool:
    """Makes these the job's nodes. Returns whether the state changed."""
    nodes, desired = state.nodes, dict.fromkeys(names)
    if nodes.keys() == desired.keys():
        return False
    for name in nodes.keys() - desired.keys():
        state.first_round = max(state.first_round, nodes.pop(name).round)
    nodes.update({name: JobNode(round=state.first_round) for name in desired if name not in nodes})
    return True


def set_paused(state: JobState[Any, Any], paused: bool, now: float) -> bool:
    """Follows the job's pause annotation. Returns whether the state changed.

    When the pause ends, the deadlines of the running nodes are extended by its length.
    """
    if paused == (state.paused_at is not None):
        return False
    if state.paused_at is not None:
        for node in state.nodes.values():
            if node.phase is NodePhase.RUNNING and node.since is not None:
                node.since += now - state.paused_at
    state.paused_at = now if paused else None
    return True


def set_delivery_paused(state: JobState[Any, Any], delivery_paused: bool, now: float) -> bool:
    """Follows `cloudcore pause`. Returns whether the state changed.

    When delivery resumes, every deadline restarts, because those in a restored state would all have passed.
    """
    if delivery_paused == state.delivery_paused:
        return False
    state.delivery_paused = delivery_paused
    if not delivery_paused:
        for node in state.nodes.values():
            if not node.ended and node.since is not None:
                node.since = now
            if node.waits_for_budget:
                node.spent_seconds = 0.0
        if state.paused_at is not None:
            state.paused_at = now
    return True


def follow_budget(node: JobNode[Any], budget_wait: str, now: float) -> None:
    """Stops the node's deadline while its budget holds images back. It then has the time that was left."""
    if node.ended:
        return
    if budget_wait and node.spent_seconds is None:
        node.spent_seconds = 0.0 if node.since is None else max(now - node.since, 0.0)
    elif not budget_wait and node.spent_seconds is not None:
        node.since = None if node.since is None else now - node.spent_seconds
        node.spent_seconds = None
    node.reason = node_reason(budget_wait)


def _holding_wait(node: JobNode[Any], budget: NodeBudget, availability: Availability) -> str:
    """Nothing holds back a pull from a registry that has begun. Only a connected node is known to pull so."""
    is_pulling = node.phase is NodePhase.RUNNING and availability in _CONNECTED and not budget.is_enforced
    return "" if is_pulling else budget.wait


def shift_times(state: JobState[Any, Any], step_seconds: float) -> None:
    """Moves every stored time by a step of the clock, so that each node keeps the time that it had left."""
    state.started_at += step_seconds
    if state.paused_at is not None:
        state.paused_at += step_seconds
    for node in state.nodes.values():
        if node.since is not None:
            node.since += step_seconds


def adopt_clock(state: JobState[Any, Any], now: float, clock_ahead_seconds: float) -> bool:
    """Converts a state that another process saved to our clock. Returns whether the state changed.

    The time since the save is taken as the lesser of what our clock and the API server's show, and at least zero.
    """
    step_seconds = clock_ahead_seconds - state.clock_ahead_seconds
    if step_seconds < _MIN_CLOCK_DIFFERENCE_SECONDS:
        step_seconds = 0.0
    latest = max((node.since or 0.0 for node in state.nodes.values()), default=0.0)
    step_seconds = min(step_seconds, now - max(latest, state.started_at, state.paused_at or 0.0))
    shift_times(state, step_seconds)
    return bool(step_seconds)


def check_stores(state: JobState[Any, Any], store_of: Callable[[str], str], now: float) -> bool:
    """Fails each node whose store, which records what it has run, was replaced. Returns whether any was."""
    changed = False
    for name, node in state.nodes.items():
        if node.store and not node.ended and store_of(name) not in ("", node.store):
            node.end(now, "the node's store was replaced during the run, so it is unknown what has run")
            changed = True
    return changed


def plan(
    state: JobState[Any, Any],
    availability_of: Callable[[str], Availability],
    now: float,
    *,
    continuous: bool,
    blocked: bool,
    once: bool = False,
    budget_of: Callable[[str], NodeBudget] = lambda _: NodeBudget(),
) -> Plan:
    """Applies the deadlines, and chooses the nodes to dispatch.

    While `blocked`, no node starts, and a waiting node does not time out. Work that runs `once` may itself take
    a node offline, so such a node still counts towards the concurrency.

    A node that waits for its budget does not count. It starts after the others, and only if the budget is enforced.
    """
    if state.delivery_paused:
        return Plan([], False, math.inf)
    ready, ready_last, busy, missing, changed, wake_at = [], [], 0, 0, False, math.inf
    blocked |= state.paused_at is not None
    for name, node in state.nodes.items():
        availability, budget = availability_of(name), budget_of(name)
        before = node.phase, node.since, node.reason
        follow_budget(node, _holding_wait(node, budget, availability), now)
        wake_at = min(
            wake_at, _apply_deadline(state, node, availability, now, continuous=continuous, blocked=blocked)
        )
        # It may just have been made to wait again.
        follow_budget(node, _holding_wait(node, budget, availability), now)
        changed |= before != (node.phase, node.since, node.reason)
        missing += availability is Availability.MISSING and not node.ended
        if node.phase is NodePhase.RUNNING and (once or availability is not Availability.OFFLINE):
            busy += not node.waits_for_budget
        elif node.phase is NodePhase.WAITING and availability in _CONNECTED and not blocked:
            if not budget.wait:
                ready.append(name)
            elif budget.is_enforced:
                ready_last.append(name)
    if once and not state.within_tolerance:
        return Plan([], _stop_unfinished(state, now) or changed, wake_at)
    if (
        once
        and missing
        and not state.options.tolerates(state.counts[NodePhase.FAILED] + missing, len(state.nodes))
    ):
        return Plan([], changed, wake_at)  # the missing nodes are about to fail, which stops all the others
    if state.stage_ended and not state.ended:
        _open_next_stage(state)
        return plan(state, availability_of, now, continuous=continuous, blocked=blocked, once=once)._replace(
            changed=True
        )
    return Plan([*ready, *ready_last][: max(state.options.concurrency - busy, 0)], changed, wake_at)


def _stop_unfinished(state: JobState[Any, Any], now: float) -> bool:
    unfinished = (NodePhase.WAITING, NodePhase.SUCCEEDED) if state.has_later_stage else (NodePhase.WAITING,)
    stopped = [node for node in state.nodes.values() if node.phase in unfinished]
    for node in stopped:
        node.phase, node.since = NodePhase.STOPPED, now
    return bool(stopped)


def _open_next_stage(state: JobState[Any, Any]) -> None:
    state.stage += 1
    for node in state.nodes.values():
        if node.phase is NodePhase.SUCCEEDED:
            node.phase, node.since = NodePhase.WAITING, None


def _apply_deadline(
    state: JobState[Any, Any],
    node: JobNode[Any],
    availability: Availability,
    now: float,
    *,
    continuous: bool,
    blocked: bool,
) -> float:
    """Fails the node if it has timed out or is missing, or retries it. Returns its next deadline."""
    timeout_seconds = state.options.timeout_seconds
    if node.ended:
        if not continuous or node.phase is NodePhase.SUCCEEDED or availability is Availability.MISSING:
            return math.inf
        if node.round > state.first_round and now < (retry_at := (node.since or 0) + _RETRY_SECONDS):
            return retry_at
        node.wait_again()
    if availability is Availability.MISSING:
        if now < state.started_at + _JOIN_LAG_SECONDS:
            return state.started_at + _JOIN_LAG_SECONDS
        node.end(now, "there is no edge Node of this name")
        return math.inf
    if node.phase is NodePhase.WAITING and (availability in _CONNECTED or continuous or blocked):
        node.since = None
        return math.inf
    if state.paused_at is not None or node.waits_for_budget:
        return math.inf
    if node.since is None:
        node.since = now
    if now < node.since + timeout_seconds:
        return node.since + timeout_seconds
    if availability in (Availability.UNSEEN, Availability.RETURNING):
        return now + 1  # its result may be waiting in its outbox
    if node.phase is NodePhase.WAITING:
        node.end(now, f"timed out: the node was offline for {timeout_seconds} s", timed_out=True)
    elif continuous and availability is Availability.OFFLINE:
        node.wait_again()
    else:
        offline = ", and the node is offline" if availability is Availability.OFFLINE else ""
        node.end(
            now, f"timed out: not done {timeout_seconds} s after the work was sent{offline}", timed_out=True
        )
    return now + _RETRY_SECONDS if continuous else math.inf
