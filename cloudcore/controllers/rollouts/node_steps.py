"""Moves one node towards its goal: pull, update, soak. No I/O: the time is an argument.

The timers are not stored. So under a new leader an unfinished node has its whole timeout, and soaks again.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from cloudcore.controllers.jobs.schedule import NodeBudget
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.rollouts.changes import Changes
from cloudcore.controllers.rollouts.health import Verdict, judge_disk, judge_pods, short_uid
from cloudcore.controllers.rollouts.pods import Pod
from cloudcore.controllers.rollouts.spec import RolloutSpec
from cloudcore.controllers.rollouts.state import NodeRecord, RolloutState, Step
from cloudcore.ha.messages import RevisionReport
from proto.transport.session import SILENCE_SECONDS

_MAX_TICK_SECONDS = 5  # a longer gap between two steps is time in which nothing was observed
_RETURN_SECONDS = 5  # for a node that is back to send the status of its pods
_UNCONFIRMED_SECONDS = 30
_PULL_ROUNDS = 2  # one may fail only because the link was down
_PULL_RETRY_SECONDS = 600  # for a node that has failed to pull the stable revision's images


class NodeFacts(NamedTuple):
    labels: Mapping[str, str]
    online: bool | None  # None while it is not known
    report: RevisionReport | None = None
    pods: Sequence[Pod] = ()  # those that use one of the objects, or belong to one
    is_affected: bool = True  # by the revision in progress
    pulled: str | None = None  # once its pull has ended: why it failed, or empty
    holds_objects: bool = True  # if not, it has only pods of a DaemonSet
    budget: NodeBudget = NodeBudget()
    link_bytes: LinkBytes = LinkBytes()  # of its pull, once that has ended

    @property
    def may_start_pull(self) -> bool:
        """Nothing would hold back a pull from the registry."""
        return not self.budget.wait or self.budget.is_enforced

    @property
    def answered_probes(self) -> int:
        return self.report.answered_probes if self.report else 0


@dataclass(slots=True)
class Timers:
    goal: int
    ticked_at: float | None = None
    back_at: float = -math.inf
    spent_seconds: float = 0
    allowance_seconds: float = 0
    soaked_seconds: float | None = None  # None while it is not ready
    on_disk_at: float | None = None
    confirmed_at: float = math.inf  # when the revision was last known to be on disk, or the node came online
    terminating_at: float | None = None
    restarts: dict[str, int] = field(default_factory=dict)
    failed_pulls: int = 0
    cause: str = ""
    late_cause: str = ""  # why it fails once it has shown that it is online
    answered_probes: int = 0  # when it became late, or its soak ended
    soaked_at: float | None = None  # when its soak ended
    healthy_at: float = math.inf  # known once it has answered a probe after that
    budget_wait: str = ""  # why its images wait for its budget, which stops its timeout

    def suspend(self, *, is_offline: bool) -> None:
        self.ticked_at = None
        if is_offline:
            self.budget_wait = ""
            self.back_at, self.failed_pulls, self.late_cause, self.soaked_at = math.inf, 0, "", None

    def tick(self, now: float) -> float:
        if self.ticked_at is None:
            self.confirmed_at = now
        elapsed = 0 if self.ticked_at is None else min(now - self.ticked_at, _MAX_TICK_SECONDS)
        self.ticked_at, self.back_at = now, min(self.back_at, now)
        return elapsed


class NodeStepper:
    """One pass over a rollout's nodes."""

    def __init__(
        self,
        state: RolloutState,
        spec: RolloutSpec,
        changes: Changes,
        now: float,
        *,
        is_paused: bool,
        is_open: bool,
    ) -> None:
        self.replace: list[tuple[str, Pod]] = []  # to be deleted once the state is saved
        self.probe: list[str] = []
        self._state = state
        self._spec = spec
        self._changes = changes
        self._now = now
        self._is_paused = is_paused
        self._is_open = is_open

    def step(self, node: str, record: NodeRecord, facts: NodeFacts, timers: Timers) -> None:
        """The node must be online, and have a goal."""
        if timers.back_at == math.inf:  # it was counted as online until its silence was noticed
            timers.spent_seconds = min(
                timers.spent_seconds, max(self._spec.timeout_seconds - SILENCE_SECONDS, 0)
            )
        elapsed = timers.tick(self._now)
        if timers.budget_wait:
            elapsed, timers.budget_wait = 0, ""
        if timers.late_cause:
            self._fail_if_online(node, facts, timers)
        elif record.step is Step.WAITING:
            self._start(record, facts, timers)
        elif record.step is Step.PULLING:
            self._pull(node, record, facts, timers, elapsed)
        elif not (facts.pods and self._now < timers.back_at + _RETURN_SECONDS):
            self._update(node, record, facts, timers, elapsed)

    def _start(self, record: NodeRecord, facts: NodeFacts, timers: Timers) -> None:
        change = self._changes.between((*record.earlier, record.given), record.goal)
        is_blocked = any(
            pod.daemon_set in change.daemon_sets & change.unknown_templates for pod in facts.pods
        )
        if self._is_paused or not self._is_open or is_blocked:
            return
        if not (pull := self._changes.pull_for(change, record.goal, facts.pods)):
            record.give(record.goal, Step.UPDATING)
        elif facts.may_start_pull:
            record.step, record.pull = Step.PULLING, pull
        else:
            timers.budget_wait = facts.budget.wait

    def _pull(self, node: str, record: NodeRecord, facts: NodeFacts, timers: Timers, elapsed: float) -> None:
        state = self._state
        if facts.pulled == "":
            state.failures.pop(node, None)
            if not self._is_paused:
                revision = state.get(record.goal)
                revision.moved_bytes, revision.saved_bytes = LinkBytes.total([revision, facts.link_bytes])
                record.give(record.goal, Step.UPDATING)
            return
        # Over the link the budget holds back a pull that runs, and otherwise only the next one.
        is_held = not facts.pulled if facts.budget.is_enforced else facts.pulled or node in state.failures
        if facts.budget.wait and is_held:
            timers.budget_wait = facts.budget.wait
            return
        timers.spent_seconds += elapsed
        if node in state.failures:
            if record.goal == state.stable and timers.spent_seconds >= _PULL_RETRY_SECONDS:
                timers.spent_seconds, timers.failed_pulls = 0, 0
                del state.failures[node]
                self._pull_again(record)
        elif facts.pulled:
            timers.failed_pulls += 1
            if timers.failed_pulls < _PULL_ROUNDS:
                self._pull_again(record)
            else:
                state.fail(node, f"the pull failed: {facts.pulled}")
                timers.spent_seconds = 0
        elif timers.spent_seconds >= self._spec.timeout_seconds:
            self._time_out(node, "the pull has not ended", facts, timers)

    def _pull_again(self, record: NodeRecord) -> None:
        if record.pull:
            record.pull = msgspec.structs.replace(record.pull, round=record.pull.round + 1)

    def _update(
        self, node: str, record: NodeRecord, facts: NodeFacts, timers: Timers, elapsed: float
    ) -> None:
        state, verdict = self._state, self._judge(record, facts, timers)
        if (
            facts.budget.wait
            and facts.budget.is_enforced
            and any(pod.may_wait_for_image for pod in facts.pods)
        ):
            timers.budget_wait = facts.budget.wait
        else:
            timers.spent_seconds += elapsed
        if verdict is None:
            return
        timers.cause = verdict.cause
        self.replace += [(node, pod) for pod in verdict.replace]
        record.awaited |= {pod.controller for pod in verdict.replace}
        if verdict.cause:
            timers.soaked_seconds = timers.soaked_at = None
            if record.step is Step.HEALTHY:
                record.step, timers.spent_seconds = Step.UPDATING, 0
            if record.step is not Step.REVERTING and node not in state.failures:
                self._fail_if_late(node, verdict, facts, timers)
            return
        record.awaited = frozenset()
        timers.soaked_seconds = 0 if timers.soaked_seconds is None else timers.soaked_seconds + elapsed
        if record.goal == state.stable:
            del state.nodes[node]
            if record.step is not Step.REVERTING:
                state.failures.pop(node, None)
        elif timers.soaked_seconds >= self._spec.soak_seconds and (
            record.step is Step.HEALTHY or self._has_answered(node, facts, timers)
        ):
            record.step, record.earlier, record.old_pods = Step.HEALTHY, (), frozenset()
            if not state.halted:
                state.failures.pop(node, None)

    def _has_answered(self, node: str, facts: NodeFacts, timers: Timers) -> bool:
        """The pods of a node whose link was cut still look Ready, so a soak ends only once it answers a probe."""
        if not (facts.pods or self._spec.soak_seconds):
            return True
        now = self._now
        if timers.soaked_at is None:
            timers.soaked_at, timers.healthy_at, timers.answered_probes = now, math.inf, facts.answered_probes
        if timers.healthy_at == math.inf:
            is_slow = now > timers.soaked_at + _RETURN_SECONDS
            if facts.answered_probes == timers.answered_probes:
                self.probe.append(node)
                timers.cause = "it does not answer" if is_slow else ""
            else:
                timers.healthy_at = now + _RETURN_SECONDS if is_slow and facts.pods else now
        return now >= timers.healthy_at

    def _fail_if_late(self, node: str, verdict: Verdict, facts: NodeFacts, timers: Timers) -> None:
        if verdict.is_final:
            self._state.fail(node, verdict.cause)
        elif timers.spent_seconds >= self._spec.timeout_seconds + timers.allowance_seconds:
            self._time_out(node, verdict.cause, facts, timers)

    def _time_out(self, node: str, cause: str, facts: NodeFacts, timers: Timers) -> None:
        """A link that was cut takes a while to be noticed, so the node fails only if it answers a probe."""
        timers.late_cause = f"not healthy within {self._spec.timeout_seconds} s: {cause}"
        timers.answered_probes = facts.answered_probes
        self.probe.append(node)

    def _fail_if_online(self, node: str, facts: NodeFacts, timers: Timers) -> None:
        if facts.report and facts.report.answered_probes != timers.answered_probes:
            self._state.fail(node, timers.late_cause)
            timers.late_cause = ""
        else:
            self.probe.append(node)

    def _judge(self, record: NodeRecord, facts: NodeFacts, timers: Timers) -> Verdict | None:
        """None if there is no news."""
        now, report, pods = self._now, facts.report, facts.pods
        verdict = judge_disk(record.given, report)
        if report is None or verdict.cause:
            # A change of status, or a new session, leaves an object unconfirmed for a moment.
            is_brief = record.old_pods is not None and now < timers.confirmed_at + _UNCONFIRMED_SECONDS
            return None if is_brief and not verdict.is_final else verdict
        timers.confirmed_at = now
        if record.old_pods is None:
            record.old_pods = frozenset(map(short_uid, pods))
        starting = {short_uid(pod) for pod in pods if pod.reads_at_start and pod.is_about_to_read}
        record.restarted_pods |= starting & record.old_pods
        if timers.on_disk_at is None:
            timers.on_disk_at = now
        if timers.terminating_at is None or any(pod.is_terminating for pod in pods):
            timers.terminating_at = now
        verdict = judge_pods(
            record,
            self._changes.between(record.earlier, record.given),
            pods,
            report,
            on_disk_seconds=now - timers.on_disk_at,
            quiet_seconds=now - timers.terminating_at,
        )
        timers.allowance_seconds = max(timers.allowance_seconds, verdict.allowance_seconds)
        before, timers.restarts = timers.restarts, {pod.uid: pod.restarts for pod in pods}
        restarted = next((pod for pod in pods if pod.restarts > before.get(pod.uid, pod.restarts)), None)
        if restarted and not verdict.cause and record.step is not Step.REVERTING:
            return Verdict(f"pod {restarted.key.name} has restarted")
        return verdict
