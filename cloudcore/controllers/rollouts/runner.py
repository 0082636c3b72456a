"""One reconcile of one rollout, on the leader. Nothing acts on a state before it is saved."""

import math
import time
from typing import NamedTuple

from msgspec.structs import replace

from cloudcore.controllers.jobs.budget_waits import describe_waits
from cloudcore.controllers.rollouts import facts, spec_checks, status_text, transitions
from cloudcore.controllers.rollouts.changes import Changes
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.history import History
from cloudcore.controllers.rollouts.loader import LAG_SECONDS, RETRY_SECONDS, CacheLags, HistoryLoader
from cloudcore.controllers.rollouts.node_steps import NodeFacts
from cloudcore.controllers.rollouts.pod_deleter import PodDeleter
from cloudcore.controllers.rollouts.pods import PodIndex
from cloudcore.controllers.rollouts.progress import Progress, Standing
from cloudcore.controllers.rollouts.pulls import Pulls
from cloudcore.controllers.rollouts.reviser import Reviser
from cloudcore.controllers.rollouts.spec import Manifest, RolloutSpec
from cloudcore.controllers.rollouts.staging import Rollout
from cloudcore.controllers.rollouts.state import Step
from cloudcore.controllers.rollouts.status import CONFLICT, NOTHING_SELECTED, RolloutStatus
from cloudcore.controllers.rollouts.status_text import Circumstances
from cloudcore.controllers.rollouts.status_writer import RolloutStatusWriter
from cloudcore.controllers.rollouts.store import RolloutStore
from cloudcore.desired.kind_source import FORBIDDEN
from cloudcore.desired.kinds import LOADING, UNREADABLE, Problem
from cloudcore.kube.conditions import StandardCondition, read_readiness
from cloudcore.kube.informer import Name

_TICK_SECONDS = 1  # while a node's timers run
_PAUSED = "delivery is paused by `cloudcore pause`"
_UNOBSERVED = "cloudcore cannot read the nodes, the pods or the objects"


class _Result(NamedTuple):
    """Of the nodes' part of a reconcile."""

    status: RolloutStatus
    around: Circumstances
    waits_for: str
    due_at: float


def _last_loaded_rules(manifest: Manifest, history: History, status: RolloutStatus) -> str:
    """For a new leader. Empty if the spec has changed, or the rollout has only its first revision and is not Ready."""
    readiness = read_readiness({"conditions": status.conditions})
    is_new = len(history.state.revisions) == 1 and not (
        readiness and readiness.type is StandardCondition.READY
    )
    return "" if is_new or status.observed_generation != manifest.generation else history.state.rules_hash


class RolloutRunner:
    def __init__(self, context: RolloutContext, name: Name, pods: PodIndex) -> None:
        self.pulls = Pulls(context, name)
        self.store = RolloutStore(context.api, context.system_namespace, name)
        self.node_count = 0
        self._context = context
        self._pods = pods
        self._reviser = Reviser(context, self.store)
        self._loader = HistoryLoader(context, name, self.store, self._reviser)
        self._status_writer = RolloutStatusWriter(context)
        self._progress = Progress()
        self._deleter = PodDeleter(context.api)
        self._loaded_rules: str | None = None  # the hash of the last rules that every replica had

    async def reconcile(self, manifest: Manifest, rollout: Rollout) -> float:
        """Returns the monotonic time at which it is due again."""
        try:
            return await self._reconcile(manifest, rollout)
        except CacheLags:
            return time.monotonic() + LAG_SECONDS
        except BaseException:
            self._loader.forget()
            raise

    async def _reconcile(self, manifest: Manifest, rollout: Rollout) -> float:
        context, edits, status = self._context, self._reviser.edits, self._status_writer.last(manifest)
        problems = spec_checks.spec_problems(context, manifest, rollout)
        is_unread = any(one.reason in (LOADING, UNREADABLE, FORBIDDEN) for one in problems)
        may_read = not (is_unread or context.pause.active)
        edits.on_cache(facts.cached_versions(context, rollout), time.monotonic())
        history = await self._loader.load(manifest, status, rollout if may_read else None)
        if history and self._loaded_rules is None:
            self._loaded_rules = _last_loaded_rules(manifest, history, status)
        if history and may_read:
            await self._revise(manifest, rollout, history, is_valid=not problems)
        problems += [*self._loader.problems, *filter(None, [self._deleter.problem])]

        around = self._circumstances(manifest, rollout, problems)
        if history is None:
            status = replace(status, request=self._loader.answer_without_history(manifest, status.request))
            result = _Result(status, around, _PAUSED if context.pause.active else "", self._loader.retry_at)
        elif may_read and isinstance(manifest.spec, RolloutSpec) and facts.can_observe(context, rollout):
            result = await self._move_nodes(manifest.spec, rollout, history, status, around)
        else:
            result = self._hold_nodes(history, status, around)
        write_at = await self._write_status(manifest, history, result)
        await self._loader.delete_unused_secrets()
        return min(result.due_at, write_at, edits.read_at if history and may_read else math.inf)

    async def _revise(
        self, manifest: Manifest, rollout: Rollout, history: History, *, is_valid: bool
    ) -> None:
        if self._loader.is_read_due(manifest, rollout, is_valid=is_valid):
            nodes = facts.node_facts(self._context, rollout, history, self._pods, self.pulls)
            answer = history.state.answer
            await self._loader.read(manifest, rollout, history, nodes, is_valid=is_valid)
            if history.state.answer != answer:
                self._progress.restart_unready()

    async def _move_nodes(
        self,
        spec: RolloutSpec,
        rollout: Rollout,
        history: History,
        status: RolloutStatus,
        around: Circumstances,
    ) -> _Result:
        nodes = facts.node_facts(self._context, rollout, history, self._pods, self.pulls)
        standing, due_at = await self._step(spec, rollout, history, nodes, around)
        status = status_text.with_nodes(status, history.state, nodes, self._progress.timers, standing)
        rules_hash = history.state.rules_hash
        unaware = facts.unaware_replicas(nodes, rules_hash) if rules_hash != self._loaded_rules else []
        if not unaware:
            self._loaded_rules = rules_hash
        around = around._replace(
            problems=[*around.problems, *unaware],
            notes=spec_checks.unmatched(self._context, spec, rollout, nodes),
            outdated_pods=facts.outdated_pods(history.state, nodes),
            budget_waits=describe_waits(standing.budget_waits),
        )
        return _Result(status, around, standing.waits_for, due_at)

    def _hold_nodes(self, history: History, status: RolloutStatus, around: Circumstances) -> _Result:
        self._progress.suspend()
        waits_for = _PAUSED if self._context.pause.active else _UNOBSERVED
        if history.state.rules_hash != self._loaded_rules and not around.problems:
            around = around._replace(problems=[Problem(LOADING, waits_for)])
        return _Result(status, around, waits_for, time.monotonic() + RETRY_SECONDS)

    async def _write_status(self, manifest: Manifest, history: History | None, result: _Result) -> float:
        """Returns when to try again, if it was too soon."""
        status, state = result.status, history.state if history else None
        if history:
            if (live := self._reviser.live) is not None:
                status = status_text.with_objects(status, history, live)
            status = status_text.with_revisions(status, history.state, is_paused=manifest.paused)
        status = status_text.with_conditions(
            status, manifest.generation, state, result.waits_for, result.around
        )
        write_at = await self._status_writer.write(manifest, status)
        for note in result.around.notes:
            self._context.events.record(manifest.reference, NOTHING_SELECTED, note)
        return write_at

    def _circumstances(self, manifest: Manifest, rollout: Rollout, problems: list[Problem]) -> Circumstances:
        conflicts = sorted(
            spec_checks.conflicts(self._context, rollout), key=lambda conflict: not conflict[0]
        )
        is_lost, conflict = conflicts[0] if conflicts else (False, "")
        spec = manifest.spec if isinstance(manifest.spec, RolloutSpec) else RolloutSpec(())
        return Circumstances(
            [*problems, *([Problem(CONFLICT, conflict)] if is_lost else ())],
            conflict,
            self._reviser.edits.is_collecting,
            manifest.paused,
            spec.window.text if spec.window and not spec.window.is_open(time.time()) else "",
            spec.tolerance,
        )

    async def _step(
        self,
        spec: RolloutSpec,
        rollout: Rollout,
        history: History,
        nodes: dict[str, NodeFacts],
        around: Circumstances,
    ) -> tuple[Standing, float]:
        """Also returns when the next step is due."""
        state, now, self.node_count = history.state, time.monotonic(), len(nodes)
        templates = facts.live_templates(self._context, rollout)
        changes = Changes(state, history.snapshots, templates, restarts_pods=spec.restarts_pods)
        before = state.in_progress, state.wave
        # A rollout that has lost an object to another goes on with the rest.
        has_problem = any(one.reason != CONFLICT for one in around.problems)
        standing = self._progress.step(
            state,
            spec,
            nodes,
            changes,
            now,
            is_paused=around.is_paused or around.is_collecting or has_problem,
            is_open=not around.closed_window,
        )
        transitions.prune(state, spec.history_limit, (pod for one in nodes.values() for pod in one.pods))
        await history.save()
        await self.pulls.assign(state)
        for node in standing.probe:
            self._context.presence.probe(node)
        has_more = await self._deleter.delete_some(standing.replace)
        has_new_hash = any(
            pod.daemon_set and not (pod.has_started or state.revision_of_pod(pod.daemon_set, pod.pod_hash))
            for _, pod in standing.replace
        )
        # A read restores the templates, releases what has lost its label, and learns the templates' hashes.
        if before[0] != state.in_progress or has_new_hash:
            self._reviser.edits.request_read(now)
        if has_more or before != (state.in_progress, state.wave):
            return standing, now
        active = [node for node, record in state.nodes.items() if record.goal and nodes[node].online]
        timed = (node for node in active if node not in state.failures and node not in standing.budget_waits)
        if any(state.nodes[node].step is not Step.WAITING for node in timed):
            return standing, now + _TICK_SECONDS
        return standing, now + RETRY_SECONDS if active or (spec.window and state.in_progress) else math.inf
