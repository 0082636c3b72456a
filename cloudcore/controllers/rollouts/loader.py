"""Loads one rollout's history on the leader, and decides when the reviser reads the cluster's objects."""

import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from cloudcore.controllers.rollouts.capture import CannotCapture
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.history import History
from cloudcore.controllers.rollouts.node_steps import NodeFacts
from cloudcore.controllers.rollouts.requests import Verb, parse_request
from cloudcore.controllers.rollouts.reviser import Reviser
from cloudcore.controllers.rollouts.spec import Manifest, parse_manifest
from cloudcore.controllers.rollouts.staging import Rollout
from cloudcore.controllers.rollouts.status import Answer, RolloutStatus
from cloudcore.controllers.rollouts.store import RolloutStore
from cloudcore.desired.kind_source import FORBIDDEN
from cloudcore.desired.kinds import LOADING, Problem
from cloudcore.kube.errors import ApiError
from cloudcore.kube.informer import Name
from cloudcore.kube.resources import EDGE_ROLLOUTS

RETRY_SECONDS = 5
LAG_SECONDS = 0.2  # for a watch, or the DaemonSet controller, to catch up
_STATE_LOST = Problem(
    "StateLost",
    "its Secrets in cloudcore's namespace are missing or damaged, so the nodes keep what they have: restore them, "
    "or run `cloudcore rollout resume` to send the present objects to all nodes at once",
)


class CacheLags(Exception):
    """The API server has a later state or EdgeRollout than the caches."""


class HistoryLoader:
    def __init__(self, context: RolloutContext, name: Name, store: RolloutStore, reviser: Reviser) -> None:
        self._context = context
        self._name = name
        self._store = store
        self._reviser = reviser
        self._history: History | None = None
        self._is_lost = False
        self._read_for: object = None  # what the objects were last read for, apart from their edits
        self._read_problem: Problem | None = None
        self._failing_since = -math.inf  # when the first of the reads that have failed in a row began

    @property
    def problems(self) -> list[Problem]:
        return [*[_STATE_LOST] * self._is_lost, *filter(None, [self._read_problem])]

    @property
    def retry_at(self) -> float:
        """What is loading is soon there, unless kube-controller-manager is down. So that wait grows."""
        now = time.monotonic()
        if self._read_problem and self._read_problem.reason == LOADING:
            return now + min(max(now - self._failing_since, LAG_SECONDS), RETRY_SECONDS)
        return now + RETRY_SECONDS

    def forget(self) -> None:
        """Call this after an error, since the history may be ahead of what is saved."""
        self._history = None

    async def load(
        self, manifest: Manifest, status: RolloutStatus, rollout: Rollout | None
    ) -> History | None:
        """With `rollout`, it makes the first revision if there is none. Raises CacheLags."""
        history = self._history
        if (
            history
            and history.state.uid == manifest.reference.uid
            and history.is_current(self._cached_version())
        ):
            return history
        self._history, self._read_for, self._is_lost = None, None, False
        context, stored = self._context, await self._store.load()
        version = stored.version if stored else ""
        if version != self._cached_version():
            raise CacheLags
        if stored and (state := stored.state):
            cache = context.staging.cache
            found = {one.number: cache.snapshot(self._name, one.snapshot) for one in state.revisions}
            snapshots = {number: one for number, one in found.items() if one is not None}
            if snapshots.keys() >= state.in_use() | {state.revision}:
                # A restored state may lack the last answer. A lagging cache shows an earlier one, and looks the same.
                lacks_answer = (
                    manifest.request == status.request.text != "" and state.answer != status.request
                )
                if lacks_answer or state.uid != manifest.reference.uid:
                    await self._require_fresh(manifest)
                self._history = History(context.api, self._store, state, snapshots, version)
                state.revisions = [one for one in state.revisions if one.number in snapshots]
                state.uid = manifest.reference.uid  # it differs only after a restore
                if lacks_answer:
                    state.answer = status.request
                await self._history.save()
                return self._history
        if stored or status.revision:
            request = parse_request(manifest.request) if manifest.request != status.request.text else None
            self._is_lost = request is None or request.verb is Verb.UNDO
        if rollout and not self._is_lost:
            number = max((one.revision for one in status.history), default=0) + 1
            async with self._reading(manifest):
                self._history = await self._reviser.start(manifest, rollout, number, version)
        return self._history

    def answer_without_history(self, manifest: Manifest, last: Answer) -> Answer:
        """A request that waited for a lost state would be carried out by surprise, once that is restored."""
        if self._is_lost and manifest.request not in ("", last.text):
            return Answer(manifest.request, False, "its state is lost, so it can only be resumed")
        return last

    def is_read_due(self, manifest: Manifest, rollout: Rollout, *, is_valid: bool) -> bool:
        edits, now = self._reviser.edits, time.monotonic()
        read_for = manifest.rules, manifest.request, is_valid, rollout.shared - rollout.keys
        if read_for != self._read_for:
            self._read_for = read_for
            edits.request_read(now)
        return now >= edits.read_at

    async def read(
        self,
        manifest: Manifest,
        rollout: Rollout,
        history: History,
        nodes: Mapping[str, NodeFacts],
        *,
        is_valid: bool,
    ) -> None:
        """Brings the history up to date with the cluster's objects and the user's request. Raises CacheLags."""
        offline = {node for node, one in nodes.items() if one.online is False}
        async with self._reading(manifest):
            await self._reviser.revise(manifest, rollout, history, offline, nodes, is_valid=is_valid)
        if self._read_problem:
            self._reviser.edits.read_at = self.retry_at
        await history.save()

    async def delete_unused_secrets(self) -> None:
        history, cache = self._history, self._context.staging.cache
        if history and history.is_cached(self._cached_version()):
            await self._store.delete_unused(cache.secrets_of(self._name), history.state)

    def _cached_version(self) -> str:
        return stored.version if (stored := self._context.staging.cache.state(self._name)) else ""

    async def _require_fresh(self, manifest: Manifest) -> None:
        """An old spec or pause would release objects, and an old request would be carried out again."""
        found = await self._context.api.find(EDGE_ROLLOUTS.path(*self._name))
        # `Rollout` follows the cache, and a spec that came during this reconcile has not been checked.
        cached = self._context.staging.manifests.objects.get(self._name)
        if not (found and cached and parse_manifest(found).intent == cached.intent == manifest.intent):
            raise CacheLags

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
