"""The objects of one kind: an informer puts them in `DesiredState`, and their labels are kept here."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

from cloudcore.desired.bodies import BodyCache, BodyLoader
from cloudcore.desired.kinds import LOADING, UNREADABLE, Problem
from cloudcore.desired.placement import node_names_of
from cloudcore.desired.staged import StagedObject, template_authors
from cloudcore.desired.state import DesiredState
from cloudcore.kube.api import Api
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CLUSTER_SYNC_POLICIES, PODS, SECRETS, SYNC_POLICIES, Resource
from proto.items import Item, Key, make_item
from proto.json_struct import Json

Labels = dict[str, str]
OnLabels = Callable[[Key, Labels | None], object]  # None: the object is gone

FORBIDDEN = "Forbidden"

_WITHHELD_KINDS = (SECRETS.item_kind, PODS.item_kind)
# Controllers read these small objects before they assign them.
_KINDS_WITH_BODIES = (
    "v1/PersistentVolume",
    "v1/PersistentVolumeClaim",
    "networking.k8s.io/v1/ServiceCIDR",
    SYNC_POLICIES.item_kind,
    CLUSTER_SYNC_POLICIES.item_kind,
)


def is_withheld(key: Key, system_namespace: str) -> bool:
    """In cloudcore's namespace, Secrets hold the CA's private key, and pods have tokens that can read it."""
    return key.namespace == system_namespace and key.kind in _WITHHELD_KINDS


def withheld_problem(system_namespace: str) -> Problem:
    message = f"pods and Secrets in cloudcore's own namespace, {system_namespace}, never sync"
    return Problem("SecretWithheld", message)


def missing_permission(verbs: str, resource: Resource, namespace: str = "") -> Problem:
    where = f"in the namespace {namespace}" if namespace else "cluster-wide"
    return Problem(
        FORBIDDEN,
        f"cloudcore is forbidden to read {resource}: grant it {verbs} on the resource "
        f'"{resource.plural}" in the API group "{resource.group}", {where}',
    )


class KindSource:
    """The labels of one kind's objects. Used directly only for Nodes, whose informer `NodeCache` owns."""

    def __init__(self, resource: Resource, on_labels: OnLabels) -> None:
        self.resource = resource
        self.kind = resource.item_kind
        self.problem: Problem | None = None  # why the kind is frozen
        self._on_labels = on_labels
        self._labels: dict[str, dict[str, Labels]] = {}  # by namespace and name

    def objects(self, namespace: str = "") -> Iterator[tuple[Key, Labels]]:
        """The objects of one namespace, or of all if `namespace` is empty."""
        for its_namespace in [namespace] if namespace else self._labels:
            for name, labels in self._labels.get(its_namespace, {}).items():
                yield Key(self.kind, its_namespace, name), labels

    def labels_of(self, key: Key) -> Labels | None:
        """None if there is no such object."""
        return self._labels.get(key.namespace, {}).get(key.name)

    def set_labels(self, key: Key, labels: Labels | None) -> None:
        names = self._labels.setdefault(key.namespace, {})
        changed = names.get(key.name) != labels
        if labels is not None:
            names[key.name] = labels
        else:
            names.pop(key.name, None)
            if not names:
                del self._labels[key.namespace]
        if changed:
            self._on_labels(key, labels)


class SourceContext(NamedTuple):
    """What the sources of all kinds share."""

    api: Api
    desired: DesiredState
    system_namespace: str
    cache: BodyCache
    loader: BodyLoader
    workers: Set[str]  # the names of the Nodes that are not edge nodes
    is_selected: Callable[[Key, Labels], bool]  # whether `on_labels` would assign the object
    on_labels: OnLabels
    on_item: Callable[[Key], object]
    on_problem: Callable[[], None]


@dataclass(slots=True)
class _Object:
    key: Key
    labels: Labels
    node_names: tuple[str, ...]
    keeps_body: bool  # even while it is not assigned
    # The item moves to `DesiredState`, unless it is withheld. There, no assignment could deliver it.
    item: Item | None
    authors: str = ""  # see `template_authors`


class InformerSource(KindSource):
    """A kind with its own informer. It keeps an object's body only while the object is assigned.

    For each change it updates `DesiredState`, then calls `on_labels` if the labels differ, and then
    `on_item`. A deleted object stays for as long as a rollout has some node at a revision with it.
    """

    def __init__(self, resource: Resource, context: SourceContext) -> None:
        super().__init__(resource, context.on_labels)
        self.problem = self._loading = Problem(LOADING, f"listing {resource}")
        self.informer = Informer(
            context.api, resource, self._parse, self._changed, on_state=self._state_changed
        )
        self._context = context
        self._desired = context.desired
        self._cache = context.cache

    def node_names_of(self, key: Key) -> tuple[str, ...]:
        obj = self._find(key)
        return obj.node_names if obj else ()

    def authors_of(self, key: Key) -> str:
        return obj.authors if (obj := self._find(key)) else ""

    def item_of(self, key: Key) -> Item | None:
        """Also that of a withheld pod, which `DesiredState` lacks."""
        obj = self._find(key)
        return obj.item if obj and obj.item else self._desired.items.get(key)

    def drop_items(self) -> None:
        for obj in self.informer.objects.values():
            self._drop(obj.key)

    def update_body(self, key: Key) -> None:
        """Loads the body of an object that is assigned, and drops that of one that is not."""
        obj, item = self._find(key), self._desired.items.get(key)
        if obj is None or item is None:
            return
        if not self._needs_body(obj):
            if item.loaded:
                self._desired.unload(self._cache.unload(item))
        elif not item.loaded:
            if (item := self._cache.load(item)).loaded:
                self._desired.put(item)
            else:
                self._context.loader.request(self.resource, key)

    def on_staged(self, key: Key) -> None:
        """Call this when the versions that a rollout has of the object have changed."""
        if obj := self._find(key):
            self.update_body(key)
            self._on_labels(key, obj.labels)
            self._context.on_item(key)
        else:
            self._on_absent(key)

    def _find(self, key: Key) -> _Object | None:
        return self.informer.objects.get((key.namespace, key.name))

    def _needs_body(self, obj: _Object) -> bool:
        return obj.keeps_body or self._desired.needs_body(obj.key)

    def _parse(self, obj: Json) -> _Object:
        item, node_names = make_item(self.kind, obj), node_names_of(self.kind, obj)
        # A pod's body says what else to assign. Its Node may join, or be restored, only later.
        may_be_on_edge = self.resource == PODS and not self._context.workers >= set(node_names)
        keeps_body = may_be_on_edge or self.kind in _KINDS_WITH_BODIES
        parsed = _Object(item.key, obj["metadata"].get("labels") or {}, node_names, keeps_body, item)
        parsed.authors = template_authors(self.kind, obj)
        if is_withheld(item.key, self._context.system_namespace):
            parsed.item = item if keeps_body else None
        elif not (self._needs_body(parsed) or self._context.is_selected(parsed.key, parsed.labels)):
            parsed.item = self._cache.unload(item)  # now, since a whole list is parsed before it is applied
        return parsed

    def _changed(self, old: _Object | None, new: _Object | None) -> None:
        if new:
            if staged := self._desired.staged.get(new.key):
                self._mark_deleted(new.key, staged, is_deleted=False)
            if new.item and not is_withheld(new.key, self._context.system_namespace):
                self._desired.put(self._cache.load(new.item))
                new.item = None
            self.set_labels(new.key, new.labels)
            self._context.on_item(new.key)
            self.update_body(new.key)
        elif old:
            self._on_absent(old.key)

    def _on_absent(self, key: Key) -> None:
        staged = self._desired.staged.get(key)
        if staged:
            self._mark_deleted(key, staged, is_deleted=True)
        if staged and (versions := staged.known_versions()):
            self._desired.put(versions[-1].item)
            self.set_labels(key, dict(versions[-1].labels))
            self._on_labels(key, self.labels_of(key))
        else:
            self._drop(key)
            self.set_labels(key, None)
        self._context.on_item(key)

    def _mark_deleted(self, key: Key, staged: StagedObject, *, is_deleted: bool) -> None:
        if staged.is_deleted != is_deleted:
            staged.is_deleted, staged.live_digest = is_deleted, ""
            self._desired.stage(key, staged)
            self._desired.recheck(key)

    def _drop(self, key: Key) -> None:
        self._desired.drop(key)
        self._cache.discard(key)

    def _state_changed(self) -> None:
        error = self.informer.problem
        if error is None:
            # With several namespaces, one can recover from an error while another is still being listed.
            self.problem = None if self.informer.loaded.is_set() else self._loading
        elif error.status == 403:
            self.problem = missing_permission("get, list and watch", self.resource, error.namespace)
        elif error.transient and error.status != 404 and self.informer.loaded.is_set():
            return  # an outage neither freezes nor unfreezes a kind that has been listed
        else:
            self.problem = Problem(UNREADABLE, f"cannot read {self.resource}: {error.message}")
        self._context.on_problem()
