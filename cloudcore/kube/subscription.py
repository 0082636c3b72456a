"""How a reflector's lists and watch events reach one store."""

import asyncio
from typing import Any, NamedTuple, Protocol

from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import Resource
from proto.json_struct import Json
from proto.selectors import Selector

Name = tuple[str, str]  # namespace and name
Version = tuple[str, str]  # UID and resourceVersion


class Query(NamedTuple):
    """What a reflector lists and watches."""

    resource: Resource
    namespace: str
    label_selector: str
    field_selector: str

    @property
    def path(self) -> str:
        return self.resource.path(self.namespace)

    @property
    def params(self) -> dict[str, str | int]:
        selectors = {"labelSelector": self.label_selector, "fieldSelector": self.field_selector}
        return {name: text for name, text in selectors.items() if text}


class ReflectorStore(Protocol):
    """What a reflector writes to. No method may raise. A store may change or keep an object that it is given."""

    versions: dict[Name, Version]  # of the objects that it has seen

    def keeps(self, obj: Json) -> bool: ...

    def parse_into(self, objects: dict[Name, Any], name: Name, obj: Json) -> None: ...

    def replace(
        self, versions: dict[Name, Version], changed: dict[Name, Any], listed_at: float, *, can_watch: bool
    ) -> None: ...

    def update(self, name: Name, version: Version, parsed: dict[Name, Any]) -> None: ...

    def delete(self, name: Name) -> None: ...

    def watch_started(self) -> None: ...

    def read_failed(self, error: ApiError) -> None: ...


class _Change(NamedTuple):
    """A watch event in the form that its store keeps, which may be far smaller than the object."""

    name: Name
    version: Version
    parsed: dict[Name, Any] | None  # None if the object is gone, and empty if it cannot be parsed


class Subscription:
    """One store's place in a reflector."""

    def __init__(self, store: ReflectorStore, query: Query, labels: Selector | None) -> None:
        self.store = store
        self.query = query
        self.labels = labels  # set if the reflector's query lacks the store's label selector
        # Cancelling the subscriber's task cancels this at once, so the store gets no call afterwards.
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Until the store has a list: each object's latest change during that list, oldest first.
        self.backlog: dict[Name, _Change] | None = {}
        self.own_list: asyncio.Task[None] | None = None
        self.own_list_version = 0  # events up to this resourceVersion are already in the store's own list

    def selects(self, obj: Json) -> bool:
        matches = self.labels is None or self.labels.matches(obj["metadata"].get("labels") or {})
        return matches and self.store.keeps(obj)

    def deliver(self, deleted: bool, obj: Json, *, shared: bool) -> None:
        """`shared` means that another store needs the object after this one."""
        if self.ended.done():
            return
        change = _Change(*identify(obj), None if deleted or not self.selects(obj) else {})
        if change.parsed is not None:
            self.store.parse_into(change.parsed, change.name, _copy(obj) if shared else obj)
        if self.backlog is None:
            self.apply(change)
        else:
            self.backlog.pop(change.name, None)
            self.backlog[change.name] = change

    def apply(self, change: _Change) -> None:
        name, version, parsed = change
        if self.ended.done():
            return
        if self.own_list_version:
            if version[1].isdecimal() and int(version[1]) <= self.own_list_version:
                return
            self.own_list_version = 0
        if parsed is None:
            self.store.delete(name)
        else:
            self.store.update(name, version, parsed)

    def read_failed(self, error: ApiError) -> None:
        """A 410 is no problem to report: the next list mends it."""
        if error.status != 410 and not self.ended.done():
            self.store.read_failed(error)

    def fail(self, error: Exception) -> None:
        """Raises an unexpected exception in the subscriber's task."""
        if not self.ended.done():
            self.ended.set_exception(error)


class Listing:
    """A list that is being read for one store. The store is not touched until the list is complete."""

    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self.versions: dict[Name, Version] = {}
        self.changed: dict[Name, Any] = {}

    def add(self, obj: Json, *, shared: bool) -> None:
        subscription, store = self.subscription, self.subscription.store
        if not subscription.ended.done() and subscription.selects(obj):
            name, version = identify(obj)
            self.versions[name] = version
            if version != store.versions.get(name):
                store.parse_into(self.changed, name, _copy(obj) if shared else obj)

    def commit(self, listed_at: float, *, can_watch: bool) -> None:
        self.subscription.backlog, self.subscription.own_list_version = None, 0
        if not self.subscription.ended.done():
            self.subscription.store.replace(self.versions, self.changed, listed_at, can_watch=can_watch)


def identify(obj: Json) -> tuple[Name, Version]:
    metadata = obj["metadata"]
    name = (metadata.get("namespace", ""), metadata["name"])
    return name, (metadata.get("uid", ""), metadata.get("resourceVersion", ""))


def _copy(obj: Json) -> Json:
    """A deep copy without recursion, because the API server admits deeper nesting than Python's stack does."""
    root = obj.copy()
    pending: list[Any] = [root]
    while pending:
        container = pending.pop()
        for key, value in container.items() if type(container) is dict else enumerate(container):
            if type(value) is dict or type(value) is list:
                container[key] = copied = value.copy()
                pending.append(copied)
    return root
