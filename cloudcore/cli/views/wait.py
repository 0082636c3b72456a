"""Watches one object until it has finished, failed or been deleted, or the timeout passes."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from cloudcore.cli.views.resolve_rules import RuleResolver
from cloudcore.cli.views.rollouts import failed_holder, rollout_progress
from cloudcore.cli.views.selection_history import SelectionHistory
from cloudcore.cli.views.watched import as_cloudcore_watches
from cloudcore.controllers.syncpolicy.policy import parse_manifest
from cloudcore.desired.kinds import Problem
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import find_condition
from cloudcore.kube.discovery import ServedKind, find_kind, match_kind
from cloudcore.kube.errors import ApiError
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CLUSTER_SYNC_POLICIES, EDGE_ROLLOUTS, SYNC_POLICIES, Resource
from cloudcore.kube.watch_namespaces import NOT_WATCHED
from cloudcore.summaries.job_status import NodeFailure
from cloudcore.summaries.rollout import Rollout
from cloudcore.summaries.wait_status import (
    NOT_OBSERVED,
    STATUS_KINDS,
    WaitState,
    WaitStatus,
    current_status,
    wait_status_of,
)
from kubetether.backoff import Backoff
from kubetether.errors import UserError
from kubetether.waiting import wait_at_most
from proto.json_struct import Json

_KINDS = (SYNC_POLICIES, CLUSTER_SYNC_POLICIES, *STATUS_KINDS, EDGE_ROLLOUTS)
_TICK_SECONDS = 1
_DEBOUNCE_SECONDS = 0.05


class Waiter:
    """Calls `show` with each new status while it waits. `run` returns the final one."""

    def __init__(self, api: Api, system_namespace: str, show: Callable[[WaitStatus], None]) -> None:
        self._api = api
        self._system_namespace = system_namespace
        self._show = show
        self._progress = WaitStatus(WaitState.WAITING, "the API server has not answered")
        self._started_at = time.monotonic()
        self._changed = asyncio.Event()
        self._history: SelectionHistory | None = None
        self._generation = 0  # of the policy that `_history` follows
        self._history_tasks: list[asyncio.Task[None]] = []

    async def run(self, kind_ref: str, namespace: str, name: str, timeout_seconds: float) -> WaitStatus:
        backoff = Backoff(0.5, _TICK_SECONDS)
        try:
            async with asyncio.timeout(timeout_seconds), asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        resource, uid = await self._find(kind_ref, namespace, name)
                        break
                    except ApiError as error:
                        self._raise_unless_transient(error)
                        await asyncio.sleep(backoff.next())
                informer: Informer[Json] = Informer(
                    self._api,
                    resource,
                    lambda obj: obj,
                    lambda old, new: self._changed.set(),
                    on_state=self._changed.set,
                    namespace=namespace,
                    field_selector=f"metadata.name={name}",
                )
                following = tasks.create_task(informer.run(), name=f"{resource.kind} informer")
                await self._follow(informer, uid, tasks)
                following.cancel()
                self._stop_history()
        except TimeoutError:
            return self._progress._replace(state=WaitState.TIMED_OUT)
        return self._progress

    async def _find(self, kind_ref: str, namespace: str, name: str) -> tuple[Resource, str]:
        # Our own kinds come first, because other projects have a kind named Pipeline too.
        ours = [ServedKind(resource, resource.kind.lower(), (), True) for resource in _KINDS]
        await self._api.check()
        kind = match_kind(ours, kind_ref) or await find_kind(self._api, kind_ref)
        if kind is None or kind.resource not in _KINDS:
            names = ", ".join(resource.kind for resource in _KINDS)
            raise UserError(f"{kind_ref!r} is not a kind to wait for", f"name one of {names}")
        found = await find_target(self._api, kind.resource, namespace, name)
        return kind.resource, found["metadata"]["uid"]

    async def _follow(self, informer: Informer[Json], uid: str, tasks: asyncio.TaskGroup) -> None:
        while self._progress.state is WaitState.WAITING:
            await wait_at_most(self._changed, _TICK_SECONDS)
            await asyncio.sleep(_DEBOUNCE_SECONDS)
            self._changed.clear()
            try:
                if self._all_loaded([informer]):
                    self._set_progress(await self._evaluate(informer, uid, tasks))
            except ApiError as error:
                self._raise_unless_transient(error)

    async def _evaluate(self, informer: Informer[Json], uid: str, tasks: asyncio.TaskGroup) -> WaitStatus:
        obj = next(iter(informer.objects.values()), None)
        if obj is None or obj["metadata"]["uid"] != uid or "deletionTimestamp" in obj["metadata"]:
            return self._progress._replace(
                state=WaitState.DELETED, message="it was deleted during the wait", message_text=None
            )
        if informer.resource in STATUS_KINDS:
            return wait_status_of(informer.resource, obj)
        waited_seconds = time.monotonic() - self._started_at
        if informer.resource == EDGE_ROLLOUTS:
            return await rollout_progress(
                self._api, Rollout.parse(obj), self._system_namespace, waited_seconds
            )
        manifest, status = parse_manifest(obj), current_status(obj)
        if isinstance(manifest.spec, Problem):
            return _failed([manifest.spec])
        if self._history is None or self._generation != manifest.generation:
            self._stop_history()
            namespace = manifest.reference.namespace
            api = await as_cloudcore_watches(self._api, self._system_namespace)
            rules, problems = await RuleResolver(api, self._system_namespace).rules(namespace, manifest.spec)
            if problems:
                # A kind can be missing from discovery for a moment, so cloudcore must agree.
                agreed = find_condition(status, "Synced").get("reason") in {one.reason for one in problems}
                return _failed(problems) if agreed else WaitStatus(WaitState.WAITING, problems[0].message)
            self._generation = manifest.generation
            self._history = SelectionHistory(
                api, namespace, manifest.spec.nodes, rules, self._system_namespace, self._changed.set
            )
            self._history_tasks = [
                tasks.create_task(one.run(), name=f"{part} informer")
                for part, one in self._history.informers.items()
            ]
        if not self._all_loaded(self._history.informers.values()):
            return WaitStatus(WaitState.WAITING, "listing what the policy selects")
        progress = self._history.progress(status)
        if failed := await failed_holder(self._api, progress, self._system_namespace, waited_seconds):
            return failed
        # An earlier status that counted is still valid, and has the node counts.
        return self._progress if progress is NOT_OBSERVED and self._progress.total else progress

    def _stop_history(self) -> None:
        for task in self._history_tasks:
            task.cancel()
        self._history, self._history_tasks = None, []

    @staticmethod
    def _all_loaded(informers: Iterable[Informer[Any]]) -> bool:
        live = True
        for informer in informers:
            if problem := informer.problem:
                # A server that has just restarted may refuse for a moment what it allowed before.
                raise ApiError(0, problem.reason, problem.message) if informer.loaded.is_set() else problem
            live &= informer.loaded.is_set()
        return live

    def _raise_unless_transient(self, error: ApiError) -> None:
        if not error.transient:
            raise error
        self._set_progress(
            WaitStatus(WaitState.WAITING, f"{error.message}; trying again", failures=self._progress.failures)
        )

    def _set_progress(self, progress: WaitStatus) -> None:
        if progress != self._progress and progress.state is WaitState.WAITING:
            self._show(progress)
        self._progress = progress


async def find_target(api: Api, resource: Resource, namespace: str, name: str) -> Json:
    found = await api.find(resource.path(namespace, name))
    if found is None:
        place = f" in the namespace {namespace!r}" if resource.namespaced else ""
        raise UserError(
            f"there is no {resource.kind} {name!r}{place}",
            f"see `kubectl get {resource}{' -A' * resource.namespaced}`",
        )
    return found


def _failed(problems: list[Problem]) -> WaitStatus:
    unwatched = all(problem.reason == NOT_WATCHED for problem in problems)
    message = "the policy is not served in full" if unwatched else "the policy must be corrected"
    return WaitStatus(WaitState.FAILED, message, failures=tuple(NodeFailure(*p) for p in problems))
