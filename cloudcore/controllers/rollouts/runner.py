"""One reconcile of one rollout, on the leader. Nothing acts on a state before it is saved."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from cloudcore.controllers.rollouts import facts, status_text, transitions
from cloudcore.controllers.rollouts.capture import CannotCapture
from cloudcore.controllers.rollouts.changes import Changes
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.history import History
from cloudcore.controllers.rollouts.node_steps import NodeFacts
from cloudcore.controllers.rollouts.pod_deleter import PodDeleter
from cloudcore.controllers.rollouts.pods import PodIndex
from cloudcore.controllers.rollouts.progress import Progress, Standing
from cloudcore.controllers.rollouts.pulls import Pulls
from cloudcore.controllers.rollouts.requests import Verb, parse_request
from cloudcore.controllers.rollouts.reviser import Reviser, observed_in
from cloudcore.controllers.rollouts.spec import Manifest, RolloutSpec, parse_manifest
from cloudcore.controllers.rollouts.staging import Rollout
from cloudcore.controllers.rollouts.state import Step
from cloudcore.controllers.rollouts.status import CONFLICT, ObjectStatus, RolloutStatus
from cloudcore.controllers.rollouts.status_text import Circumstances
from cloudcore.controllers.rollouts.status_writer import RolloutStatusWriter
from cloudcore.controllers.rollouts.store import RolloutStore
from cloudcore.desired.kind_source import FORBIDDEN
from cloudcore.desired.kinds import LOADING, UNREADABLE, Problem
from cloudcore.kube.conditions import StandardCondition, read_readiness
from cloudcore.kube.errors import ApiError
from cloudcore.kube.informer import Name
from cloudcore.kube.resources import EDGE_ROLLOUTS

_TICK_SECONDS = 1  # while a node's timers run
_RETRY_SECONDS = 5
_LAG_SECONDS = 0.2  # for a watch, or the DaemonSet controller, to catch up
_PAUSED = "delivery is paused by `cloudcore pause`"
_UNOBSERVED = "cloudcore cannot read the nodes, the pods or the objects"
_STATE_LOST = Problem(
    "StateLost",
    "its Secrets in cloudcore's namespace are missing or damaged, so the nodes keep what they have: restore them, "
    "or run `cloudcore rollout resume` to send the present objects to all nodes at once",
)


class _CacheLags(Exception):
    pass


def _is_new(history: History, status: RolloutStatus) -> bool:
    """Whether it has only its first revision, and is not Ready yet."""
    readiness = read_readiness({"conditions": status.conditions})
    return len(history.state.revisions) == 1 and not (readiness and readiness.type is StandardCondition.READY)


class RolloutRunner:
    def __init__(self, context: RolloutContext, name: Name, pods: PodIndex) -> None:
        self.pulls = Pulls(context, name)
        self.store = RolloutStore(context.api, context.system_namespace, name)
        self.node_count = 0
        self._context = context
        self._name = name
        self._pods = pods
        self._reviser = Reviser(context, self.store)
        self._status_writer = RolloutStatusWriter(context)
        self._history: History | None = None
        self._progress = Progress()
        self._read_for: object = None  # what the objects were last read for, apart from their edits
        self._read_problem: Problem | None = None
        self._failing_since = -math.inf  # when the first of the reads that have failed in a row began
        self._deleter = PodDeleter(context.api)

    async def reconcile(self, manifest: Manifest, rollout: Rollout) -> float:
        """Returns the monotonic time at which it is due again."""
        try:
            return await self._reconcile(manifest, rollout)
        except _CacheLags:
            return time.monotonic() + _LAG_SECONDS
        except BaseException:
            self._history = None  # it may be ahead of what is saved
            raise

    async def _reconcile(self, manifest: Manifest, rollout: Rollout) -> float:
        context, edits, status = self._context, self._reviser.edits, self._status_writer.last(manifest)
        problems = facts.spec_problems(context, manifest, rollout)
        is_unread = any(one.reason in (LOADING, UNREADABLE, FORBIDDEN) for one in problems)
        may_read = not (is_unread or context.pause.active)
        edits.on_cache(facts.cached_versions(context, rollout), time.monotonic())
        history = await self._load(manifest, status, rollout if may_read else None, problems)
        if history and may_read:
            await self._revise(manifest, rollout, history, is_valid=not problems)
        problems += filter(None, (self._read_problem, self._deleter.problem))
        waits_for, due_at = _PAUSED if context.pause.active else "", time.monotonic() + _RETRY_SECONDS
        notes: list[str] = []
        if history is None:
            due_at = self._retry_at()
        elif may_read and isinstance(manifest.spec, RolloutSpec) and facts.can_observe(context, rollout):
            nodes = facts.node_facts(context, rollout, history, self._pods, self.pulls)
            around = self._circumstances(manifest, rollout, problems)
            standing, due_at = await self._step(
                manifest.spec, rollout, history, nodes, around, bool(problems)
            )
            status = status_text.with_nodes(status, history.state, nodes, self._progress.timers, standing)
            waits_for, notes = standing.waits_for, facts.unmatched(manifest, rollout, nodes)
            problems += facts.unaware_replicas(context, rollout, nodes) if _is_new(history, status) else ()
        else:
            self._progress.suspend()
            waits_for = waits_for or _UNOBSERVED
            problems += [Problem(LOADING, waits_for)] if _is_new(history, status) and not problems else ()
        if history:
            due_at = min(due_at, edits.read_at) if may_read else due_at
            status = self._with_objects(status, history)
            status = status_text.with_revisions(status, history.state, is_paused=manifest.paused)
        state = history.state if history else None
        around = self._circumstances(manifest, rollout, problems)._replace(notes=notes)
        status = status_text.with_conditions(status, manifest.generation, state, waits_for, around)
        due_at = min(due_at, await self._status_writer.write(manifest, status))
        for note in notes:
            context.events.record(manifest.reference, "NothingSelected", note)
        if history and history.is_cached(self._cached_version()):
            await self.store.delete_unused(context.staging.cache.secrets_of(self._name), history.state)
        return due_at

    def _cached_version(self) -> str:
        return stored.version if (stored := self._context.staging.cache.state(self._name)) else ""

    async def _load(
        self, manifest: Manifest, status: RolloutStatus, rollout: Rollout | None, problems: list[Problem]
    ) -> History | None:
        """With `rollout`, it makes the first revision if there is none."""
        context, cache = self._context, self._context.staging.cache
        history = self._history
        if (
            history
            and history.state.uid == manifest.reference.uid
            and history.is_current(self._cached_version())
        ):
            return history
        self._history, self._read_for = None, None
        stored = await self.store.load()
        version = stored.version if stored else ""
        if version != self._cached_version():
            raise _CacheLags
        if stored and (state := stored.state):
            found = {one.number: cache.snapshot(self._name, one.snapshot) for one in state.revisions}
            snapshots = {number: one for number, one in found.items() if one is not None}
            if snapshots.keys() >= state.in_use() | {state.revision}:
                if state.uid != manifest.reference.uid:
                    await self._require_fresh(manifest)
                self._history = History(context.api, self.store, state, snapshots, version)
                state.revisions = [one for one in state.revisions if one.number in snapshots]
                state.uid = manifest.reference.uid  # it differs only after a restore
                await self._history.save()
                return self._history
        if stored or status.revision:
            request = parse_request(manifest.request) if manifest.request != status.request.text else None
            if request is None or request.verb is not Verb.RESUME:
                problems.append(_STATE_LOST)
                return None
        if rollout:
            number = max((one.revision for one in status.history), default=0) + 1
            async with self._reading(manifest):
                self._history = await self._reviser.start(manifest, rollout, number, version)
        return self._history

    async def _revise(
        self, manifest: Manifest, rollout: Rollout, history: History, *, is_valid: bool
    ) -> None:
        edits, state, now = self._reviser.edits, history.state, time.monotonic()
        read_for = manifest.rules, manifest.request, is_valid, rollout.shared - rollout.keys
        if read_for != self._read_for:
            self._read_for = read_for
            edits.request_read(now)
        if now < edits.read_at:
            return
        nodes = facts.node_facts(self._context, rollout, history, self._pods, self.pulls)
        offline, answer = {node for node, one in nodes.items() if one.online is False}, state.answer
        async with self._reading(manifest):
            await self._reviser.revise(manifest, rollout, history, offline, nodes, is_valid=is_valid)
        if self._read_problem:
            edits.read_at = self._retry_at()
        if state.answer != answer:
            self._progress.restart_unready()
        await history.save()

    async def _require_fresh(self, manifest: Manifest) -> None:
        """An old spec or pause would release objects, and an old request would be carried out again."""
        found = await self._context.api.find(EDGE_ROLLOUTS.path(*self._name))
        if not found or parse_manifest(found).intent != manifest.intent:
            raise _CacheLags

    @asynccontextmanager
    async def _reading(self, manifest: Manifest) -> AsyncIterator[None]:
        await self._require_fresh(manifest)
        if self._read_problem is None:
            self._failing_since = time.monotonic()
        self._read_problem = None
        try:
            yield
        except CannotCapture as error:
            self._read_problem = error.problem
        except ApiError as error:
            if error.transient or error.status == 409:
                raise
            self._read_problem = Problem(FORBIDDEN if error.status == 403 else "WriteFailed", error.message)

    def _retry_at(self) -> float:
        """What is loading is soon there, unless kube-controller-manager is down. So that wait grows."""
        now = time.monotonic()
        if self._read_problem and self._read_problem.reason == LOADING:
            return now + min(max(now - self._failing_since, _LAG_SECONDS), _RETRY_SECONDS)
        return now + _RETRY_SECONDS

    def _circumstances(self, manifest: Manifest, rollout: Rollout, problems: list[Problem]) -> Circumstances:
        conflicts = sorted(facts.conflicts(self._context, rollout), key=lambda conflict: not conflict[0])
        is_lost, conflict = conflicts[0] if conflicts else (False, "")
        window = manifest.spec.window if isinstance(manifest.spec, RolloutSpec) else None
        return Circumstances(
            [*problems, *([Problem(CONFLICT, conflict)] if is_lost else ())],
            conflict,
            self._reviser.edits.is_collecting,
            manifest.paused,
            window.text if window and not window.is_open(time.time()) else "",
        )

    async def _step(
        self,
        spec: RolloutSpec,
        rollout: Rollout,
        history: History,
        nodes: dict[str, NodeFacts],
        around: Circumstances,
        has_problem: bool,
    ) -> tuple[Standing, float]:
        """Also returns when the next step is due."""
        state, now, self.node_count = history.state, time.monotonic(), len(nodes)
        templates = facts.live_templates(self._context, rollout)
        changes = Changes(state, history.snapshots, templates, restarts_pods=spec.restarts_pods)
        before = state.in_progress, state.wave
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
        if any(node not in state.failures and state.nodes[node].step is not Step.WAITING for node in active):
            return standing, now + _TICK_SECONDS
        return standing, now + _RETRY_SECONDS if active or (spec.window and state.in_progress) else math.inf

    def _with_objects(self, status: RolloutStatus, history: History) -> RolloutStatus:
        if (live := self._reviser.live) is None:
            return status
        versions, keys = observed_in(live), sorted(set(live).union(*history.recent()))
        objects = (
            ObjectStatus(
                key.kind,
                key.name,
                versions.get(key, ""),
                history.agreeing(key, live),
                history.agreeing(key, {}),
            )
            for key in keys
        )
        return replace(status, objects=tuple(objects))
