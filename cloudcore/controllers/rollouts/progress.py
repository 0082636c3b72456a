"""Opens a rollout's waves one after another, and ends its revision. No I/O: the time is an argument."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cloudcore.controllers.jobs.budget_waits import describe_waits
from cloudcore.controllers.jobs.conditions import PAST_TOLERANCE
from cloudcore.controllers.jobs.options import is_tolerated
from cloudcore.controllers.rollouts import transitions
from cloudcore.controllers.rollouts.changes import Changes
from cloudcore.controllers.rollouts.node_steps import NodeFacts, NodeStepper, Timers
from cloudcore.controllers.rollouts.pods import Pod
from cloudcore.controllers.rollouts.spec import RolloutSpec
from cloudcore.controllers.rollouts.state import NodeRecord, RolloutState, Step
from cloudcore.controllers.rollouts.waves import assign_waves

_Facts = Mapping[str, NodeFacts]


@dataclass
class Standing:
    """The result of one step."""

    waves: dict[str, int] = field(default_factory=dict)  # of every member
    waits_for: str = ""  # why the open wave cannot pass by itself
    replace: list[tuple[str, Pod]] = field(default_factory=list)  # each pod with its node
    probe: list[str] = field(default_factory=list)  # the nodes that are about to time out or end their soak
    budget_waits: dict[str, str] = field(default_factory=dict)  # the cause, by node


def failed_nodes(state: RolloutState) -> list[str]:
    """Those that have failed with the revision in progress."""
    return sorted(n for n in state.failures if n in state.nodes and state.nodes[n].goal == state.revision)


def describe_failures(state: RolloutState) -> str:
    failed = failed_nodes(state)
    count = (
        f"{len(failed)} node{'' if len(failed) == 1 else 's'} failed in wave {state.wave}, {PAST_TOLERANCE}"
    )
    return f"{count}; {failed[0]}: {state.failures[failed[0]]}" if failed else "nodes have failed"


class Progress:
    def __init__(self) -> None:
        self.timers: dict[str, Timers] = {}

    def suspend(self) -> None:
        """Call this in place of `step` while the nodes cannot be observed, so that the time does not count."""
        for timers in self.timers.values():
            timers.suspend(is_offline=False)

    def restart_unready(self) -> None:
        """Gives each node that is not ready its whole timeout again."""
        self.timers = {node: one for node, one in self.timers.items() if one.soaked_seconds is not None}

    def step(
        self,
        state: RolloutState,
        spec: RolloutSpec,
        facts: _Facts,
        changes: Changes,
        now: float,
        *,
        is_paused: bool,
        is_open: bool,
    ) -> Standing:
        """`facts` has every member. `is_open` is the window's state."""
        for known in (state.nodes, state.waves, state.failures):
            for node in known.keys() - facts.keys():
                del known[node]
        is_paused |= state.halted
        # A wave with a limit takes the nodes that can test the revision.
        order = sorted(facts, key=lambda node: (*_unfitness(facts[node]), node))
        standing = Standing(
            assign_waves(spec.waves, {node: facts[node].labels for node in order}, state.waves)
        )
        state.wave = min(state.wave, len(spec.waves))
        if state.in_progress and is_open and not is_paused:
            self._take_nodes(state, spec, facts, standing.waves)
        stepper = NodeStepper(state, spec, changes, now, is_paused=is_paused, is_open=is_open)
        self._step_nodes(state, facts, stepper)
        standing.probe = stepper.probe
        standing.budget_waits = {
            node: one.budget_wait
            for node, one in self.timers.items()
            if one.budget_wait and node not in state.failures
        }
        standing.replace = [*stepper.replace, *_stray_pods(state, facts, changes)]
        if (
            state.in_progress
            and not state.halted
            and not self._stop_on_failures(state, spec, facts, standing)
        ):
            standing.waits_for = self._pass_wave(state, spec, facts, changes, standing, is_paused=is_paused)
        return standing

    def _take_nodes(
        self, state: RolloutState, spec: RolloutSpec, facts: _Facts, waves: Mapping[str, int]
    ) -> None:
        with_online = {wave for node, wave in waves.items() if facts[node].online}
        for node, wave in waves.items():
            if wave <= state.wave and (
                facts[node].online or (spec.waves[wave - 1].limit and wave in with_online)
            ):
                state.waves[node] = wave
                record = state.nodes.setdefault(node, NodeRecord(state.stable))
                if record.goal != state.revision:
                    record.goal, record.step, record.pull = state.revision, Step.WAITING, None
                    state.failures.pop(node, None)

    def _step_nodes(self, state: RolloutState, facts: _Facts, stepper: NodeStepper) -> None:
        before, self.timers = self.timers, {}
        for node, record in list(state.nodes.items()):
            if record.goal:
                timers = before.get(node)
                timers = self.timers[node] = (
                    timers if timers and timers.goal == record.goal else Timers(record.goal)
                )
                if facts[node].online:
                    stepper.step(node, record, facts[node], timers)
                else:
                    timers.suspend(is_offline=True)

    def _stop_on_failures(
        self, state: RolloutState, spec: RolloutSpec, facts: _Facts, standing: Standing
    ) -> bool:
        counted = [
            node
            for node, wave in standing.waves.items()
            if wave <= state.wave and (facts[node].online is not False or _has_ended(state, node))
        ]
        if is_tolerated(spec.tolerance, len(failed_nodes(state)), len(counted)):
            return False
        if spec.rolls_back:
            transitions.roll_back(state, describe_failures(state))
            standing.replace = []
        else:
            state.halted = True
        return True

    def _pass_wave(
        self,
        state: RolloutState,
        spec: RolloutSpec,
        facts: _Facts,
        changes: Changes,
        standing: Standing,
        *,
        is_paused: bool,
    ) -> str:
        """Opens the next wave or completes the revision, if it may. Returns what a person may have to see to.

        A node that waits for its budget holds back no later wave, but the revision is not complete without it.
        """
        waves, waits = standing.waves, standing.budget_waits
        if not waves:
            return "no edge node holds the objects"
        opened = [node for node, wave in waves.items() if wave <= state.wave]
        if is_paused or any(
            facts[node].online is not False and not _has_ended(state, node) and node not in waits
            for node in opened
        ):
            return ""
        own, is_last = [node for node in opened if waves[node] == state.wave], len(opened) == len(waves)
        wave = spec.waves[state.wave - 1]
        if not (own or is_last or any(wave.selects(one.labels) for one in facts.values())):
            return "its selector matches no node that holds the objects"
        # While the broker is down, every node is offline, and none may count as having passed.
        witnesses = own if own and not is_last else opened
        has_witness = any(facts[node].online and _is_healthy(state, node) for node in witnesses)
        if (is_last or not has_witness) and (held := {n: waits[n] for n in witnesses if n in waits}):
            return describe_waits(held)
        if not has_witness:
            offline = sorted(node for node in witnesses if not facts[node].online)
            if len(offline) == len(witnesses):
                return f"all its nodes are offline ({', '.join(offline[:3])}{', ...' if offline[3:] else ''})"
            return "none of its nodes that are online is healthy"
        if is_last:
            is_gated = bool(spec.window or changes.between((state.stable,), state.revision).daemon_sets)
            state.waves = dict(waves)
            transitions.complete(state, waves, is_gated=is_gated)
        else:
            state.wave += 1
        return ""


def _unfitness(facts: NodeFacts) -> tuple[bool, ...]:
    return not facts.online, not facts.is_affected, bool(facts.budget.wait)


def _is_healthy(state: RolloutState, node: str) -> bool:
    record = state.nodes.get(node)
    return bool(
        record
        and record.goal == state.revision
        and record.step is Step.HEALTHY
        and node not in state.failures
    )


def _has_ended(state: RolloutState, node: str) -> bool:
    record = state.nodes.get(node)
    return bool(
        record and record.goal == state.revision and (record.step is Step.HEALTHY or node in state.failures)
    )


def _stray_pods(state: RolloutState, facts: _Facts, changes: Changes) -> list[tuple[str, Pod]]:
    """Those made from a template that their node was never given, once their DaemonSet has the node's again."""
    stray = []
    for node, one in facts.items():
        for pod in one.pods if one.online else ():
            name, change = pod.daemon_set, changes.between((), state.given_to(node))
            if (
                name in change.pod_hashes
                and name not in change.other_templates
                and not (pod.is_terminating or state.may_run(node, name, pod.pod_hash))
                and (state.revision_of_pod(name, pod.pod_hash) or not pod.has_started)
            ):
                stray.append((node, pod))
    return stray
