"""One consumer's typed cache of a kind. Informers on one connection share their watches: see `reflector`.

A new list is applied in one pass that never yields, so no reader sees half of it. While the API server cannot be
read, the cache stays as it was and `problem` says why: it is never emptied.

With `--watch-namespace`, an informer that names no namespace follows each watched one separately. It is loaded once
all of them are, and has a problem while any of them does.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.reflector import Reflector
from cloudcore.kube.resources import Resource
from cloudcore.kube.subscription import Name as Name
from cloudcore.kube.subscription import Query, Version
from kubetether.handlers import report_failure
from kubetether.logs import WarnOnce, printable
from proto.json_struct import Json

T = TypeVar("T")

# How long an HTTP status must last before it is logged. A CRD that was just installed answers 404 and 429 for a
# moment, and one that was removed answers 404 until its informer is stopped.
_QUIET_SECONDS = {401: 0, 403: 0, 404: 30, 429: 30}
_DEFAULT_QUIET_SECONDS = 2

logger = logging.getLogger(__name__)


class Informer(Generic[T]):
    """Calls `on_change(old, new)` after a change to `objects`, and `on_state` after one to `loaded` or `problem`.

    An exception in `parse` or in a handler is logged, and affects no other object or informer.
    `keep` is a filter that no selector can express. What it rejects costs no memory. It must not raise.
    After its answers change, call `list_again`.
    `watch_seconds` applies only if this informer is the one that starts the shared watch.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        parse: Callable[[Json], T],
        on_change: Callable[[T | None, T | None], None],
        *,
        on_state: Callable[[], None] | None = None,
        namespace: str = "",
        label_selector: str = "",
        field_selector: str = "",
        keep: Callable[[Json], bool] | None = None,
        watch_seconds: float = 25,
    ) -> None:
        self.resource = resource
        self.objects: dict[Name, T] = {}
        self.loaded = asyncio.Event()
        self.problem: ApiError | None = None
        self.relisting = False  # true while `on_change` gets changes from a list, and not from the watch
        self.on_state = on_state
        self._api = api
        self._keep = keep
        self._parse = parse
        self._on_change = on_change
        self._stores = [
            _Store(self, Query(resource, one, label_selector, field_selector), one_of_many=one != namespace)
            for one in api.namespaces_of(resource, namespace)
        ]
        self._watch_seconds = watch_seconds
        self._failing_since = 0.0
        self._warned: tuple[int, str] | None = None  # status and namespace
        self._read_warning = WarnOnce(logger)
        self._object_warning = WarnOnce(logger)

    @property
    def listed_at(self) -> float:
        """The monotonic time at which its latest complete list began."""
        return min(store.listed_at for store in self._stores)

    async def run(self) -> None:
        """Keeps the cache up to date until it is cancelled. Its first list begins after this call."""
        if len(self._stores) == 1:
            await self._follow(self._stores[0])
            return
        async with asyncio.TaskGroup() as tasks:
            # Unlike the group, `gather` passes a cancellation on at once, so no handler is called after it.
            name = f"{self.resource} informer"
            await asyncio.gather(*(tasks.create_task(self._follow(one), name=name) for one in self._stores))

    def list_again(self, newer_than: float) -> None:
        """Relists, in case the watch lags, unless the last list began after that monotonic time."""
        for store in self._stores:
            if store.reflector and store.listed_at <= newer_than:
                store.reflector.list_again(newer_than)

    def replay(self) -> None:
        """Calls `on_change` for every object again, like client-go's resync."""
        for name, obj in list(self.objects.items()):
            self._notify(name, obj, obj)

    async def _follow(self, store: "_Store[T]") -> None:
        store.reflector = Reflector.shared(self._api, store.query, self._watch_seconds)
        try:
            await store.reflector.feed(store, store.query)
        finally:
            store.reflector = None

    def _parse_into(self, objects: dict[Name, T], name: Name, obj: Json) -> None:
        # The members of a built-in kind's list lack these two fields.
        obj["apiVersion"], obj["kind"] = self.resource.api_version, self.resource.kind
        try:
            objects[name] = self._parse(obj)
        except Exception as error:
            title = self._title(name)
            self._object_warning.report(
                printable(f"cannot read {title}: {type(error).__name__}: {error}", 600)
            )
            logger.debug("the traceback for %s", title, exc_info=error)

    def _apply(self, gone: Iterable[Name], changed: dict[Name, T], *, from_list: bool) -> None:
        changes: list[tuple[Name, T | None, T | None]] = [
            (name, self.objects.pop(name), None) for name in gone if name in self.objects
        ]
        changes += [(name, self.objects.get(name), new) for name, new in changed.items()]
        self.objects.update(changed)
        self.relisting = from_list
        for change in changes:
            self._notify(*change)
        self.relisting = False

    def _notify(self, name: Name, old: T | None, new: T | None) -> None:
        try:
            self._on_change(old, new)
        except Exception as error:
            report_failure(self._object_warning, f"the handler of {self._title(name)}", error)

    def _update_state(self) -> None:
        problems = [store.problem for store in self._stores if store.problem]
        # A refusal comes before an outage, because it needs someone to act.
        problem = min(problems, key=lambda one: one.transient, default=None)
        loaded = all(store.listed_at > -math.inf for store in self._stores)
        changed = (_comparable(problem), loaded) != (_comparable(self.problem), self.loaded.is_set())
        self._log(problem)
        self.problem = problem
        if loaded:
            self.loaded.set()
        if changed and self.on_state:
            try:
                self.on_state()
            except Exception as error:
                report_failure(self._object_warning, f"the state handler of {self.resource}", error)

    def _log(self, problem: ApiError | None) -> None:
        if problem is None:
            self._warned = None
            self._read_warning.clear(f"following {self.resource} again")
            return
        if self.problem is None:
            self._failing_since = time.monotonic()
        quiet_seconds = _QUIET_SECONDS.get(problem.status, _DEFAULT_QUIET_SECONDS)
        cause = problem.status, problem.namespace
        if time.monotonic() - self._failing_since >= quiet_seconds and cause != self._warned:
            self._warned = cause
            self._read_warning.report(f"cannot follow {self.resource}: {printable(problem.message, 600)}")

    def _title(self, name: Name) -> str:
        return printable(f"{self.resource.kind} {'/'.join(filter(None, name))}", 400)


class _Store(Generic[T]):
    """The part of an informer's cache that one reflector writes to: a `ReflectorStore`."""

    def __init__(self, informer: Informer[T], query: Query, *, one_of_many: bool) -> None:
        self.query = query
        self.versions: dict[Name, Version] = {}
        self.listed_at = -math.inf
        self.problem: ApiError | None = None
        self.reflector: Reflector | None = None
        self._informer = informer
        self._watched_namespace = query.namespace if one_of_many else ""

    def keeps(self, obj: Json) -> bool:
        return self._informer._keep is None or self._informer._keep(obj)

    def parse_into(self, objects: dict[Name, T], name: Name, obj: Json) -> None:
        """An object that cannot be parsed is left out. It keeps its last good form, and does not look deleted."""
        self._informer._parse_into(objects, name, obj)

    def replace(
        self, versions: dict[Name, Version], changed: dict[Name, T], listed_at: float, *, can_watch: bool
    ) -> None:
        gone = self.versions.keys() - versions.keys()
        self.versions, self.listed_at = versions, listed_at
        self._informer._apply(gone, changed, from_list=True)
        # If lists succeed and watches are refused, the problem must not come and go with each relist.
        self._set_problem(None if can_watch else self.problem)

    def update(self, name: Name, version: Version, parsed: dict[Name, T]) -> None:
        self.versions[name] = version
        self._informer._apply((), parsed, from_list=False)

    def delete(self, name: Name) -> None:
        self.versions.pop(name, None)
        self._informer._apply((name,), {}, from_list=False)

    def watch_started(self) -> None:
        self._set_problem(None)

    def read_failed(self, error: ApiError) -> None:
        if (namespace := self._watched_namespace) and not error.transient:
            message = error.message
            if f'"{namespace}"' not in message:
                message += f' (in the namespace "{namespace}")'
            error = ApiError(error.status, error.reason, message, namespace)
        self._set_problem(error)

    def _set_problem(self, problem: ApiError | None) -> None:
        self.problem = problem
        self._informer._update_state()


def _comparable(problem: ApiError | None) -> tuple[int, str] | None:
    return None if problem is None else (problem.status, problem.message)
