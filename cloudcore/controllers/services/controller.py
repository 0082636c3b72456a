"""Assigns Services and EndpointSlices to the nodes that have a kubelet, without receipts.

    One assignment for          has the nodes                           and the keys
    the cluster                 all                                     the Service default/kubernetes
    each namespace              with a pod in it                        its Services
    each site                   of the site                             each slice with an endpoint in the site,
                                                                        and that slice's Service
    each slice that is wanted   that want it, and whose site has no     that slice
    beyond its own sites        endpoint in it

A node wants a slice if a policy or a pin selects it, or if the node holds its Service and an endpoint names no node.
Each slice is assigned with a variant, so such a node never gets the whole of it.
"""

from collections.abc import Collection, Iterable, Set

from cloudcore.controllers.pods.relation import Relation
from cloudcore.controllers.services.kubernetes_service import DEFAULT_SERVICE_CIDR, infer_kubernetes_service
from cloudcore.controllers.services.slices import (
    NO_SITE,
    SliceVariants,
    service_of,
    site_of,
)
from cloudcore.desired.kinds import KindRef
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.nodes import Node
from cloudcore.desired.placement import NO_NODE
from cloudcore.desired.source_manager import SourceManager
from cloudcore.desired.state import Assignment, DesiredState
from proto.items import Key, is_frozen, split_kind
from proto.json_struct import Json
from proto.sync.services import KUBERNETES_SERVICE, SERVICE
from proto.sync.status_overlay import ENDPOINT_SLICE, POD

_KINDS = (SERVICE, ENDPOINT_SLICE)
_KIND_REFS = tuple(KindRef(*split_kind(kind)) for kind in _KINDS)


class _Assignment(Assignment):
    """One of this controller's."""

    __slots__ = ("site",)

    def __init__(self, site: str = NO_SITE) -> None:
        super().__init__("its kubelet")
        self.site = site


class ServiceController:
    def __init__(self, desired: DesiredState, sources: SourceManager) -> None:
        self._desired = desired
        self._sources = sources
        self._cluster = _Assignment()
        self._namespaces: dict[str, _Assignment] = {}
        self._sites: dict[str, _Assignment] = {}  # those with a node that has a kubelet
        self._beyond_sites: dict[Key, _Assignment] = {}  # by slice; it has no key while it has no nodes
        self._labelled = Relation[str, str]()  # each Node with a site label, even a worker, and its site
        self._pods = Relation[Key, tuple[str, str]]()  # each assigned pod, and its namespace and node
        self._slice_nodes = Relation[Key, str]()  # each slice of the cluster, and the nodes that it names
        self._slice_service = Relation[Key, Key]()
        self._is_in_doubt = False

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) is None:
            return
        name = node.name
        before = self._site_of_node(name), name in self._cluster.nodes
        site, has_kubelet = (site_of(name, new.labels), new.has_kubelet) if new else (name, False)
        if before == (site, has_kubelet):
            return
        self._labelled.relate(name, {site} - {name})
        if before[1]:
            self._leave_site(name, before[0])
        is_new_site = has_kubelet and site not in self._sites
        if has_kubelet:
            self._desired.add_node(self._sites.setdefault(site, _Assignment(site)), name)
        self._set_kubelet(name, has_kubelet)
        members = self._labelled.lefts(site) if is_new_site else []
        for key in {key for one in (name, *members) for key in self._slice_nodes.lefts(one)}:
            self._assign_slice(key)
        self._assign_beyond_sites(list(self._beyond_sites), {name})

    def on_pod(self, key: Key, pod: Json) -> None:
        node, namespace = pod["spec"]["nodeName"], key.namespace
        if self._pods.rights(key) == {(namespace, node)}:
            return
        self.on_pod_released(key)
        self._pods.relate(key, {(namespace, node)})
        if namespace not in self._namespaces:
            assignment = self._namespaces[namespace] = _Assignment()
            source = self._sources.watched(SERVICE)
            for service, _ in source.objects(namespace) if source else ():
                self._desired.add_key(assignment, service)
        if node not in self._namespaces[namespace].nodes:
            self._desired.add_node(self._namespaces[namespace], node)
            self._assign_beyond_sites(self._wanted_slices(namespace), {node})

    def on_pod_released(self, key: Key) -> None:
        for namespace, node in self._pods.rights(key):
            self._pods.relate(key, set())
            if not self._pods.lefts((namespace, node)):
                self._desired.remove_node(self._namespaces[namespace], node)
                if not self._namespaces[namespace].nodes:
                    self._desired.release(self._namespaces.pop(namespace))
                self._assign_beyond_sites(self._wanted_slices(namespace), {node})

    def on_lookup(self, kind_ref: KindRef) -> None:
        if not self._cluster.nodes or kind_ref not in _KIND_REFS:
            return
        self._desired.declare_kinds(self._cluster, self._sources.resolved_kinds(_KIND_REFS))
        for key in self._sources.keys(kind_ref):
            self.on_item(key)

    def on_item(self, key: Key) -> None:
        if not self._cluster.nodes:
            return
        if key.kind == ENDPOINT_SLICE:
            self._assign_slice(key)
        elif key.kind == SERVICE:
            if assignment := self._namespaces.get(key.namespace):
                exists = key in self._desired.items
                (self._desired.add_key if exists else self._desired.remove_key)(assignment, key)
            self._assign_beyond_sites(self._slice_service.lefts(key))
        elif key == DEFAULT_SERVICE_CIDR:
            self._infer_kubernetes_service()

    def on_coverage(self, assignment: Assignment, nodes: Collection[str], keys: Collection[Key]) -> None:
        """Follows the policies and pins that select a Service or a slice."""
        if isinstance(assignment, _Assignment) or not self._cluster.nodes:
            return
        if len(keys) > 1:  # they are all of the assignment's keys
            keys = [key for kind in _KINDS for key in assignment.by_kind.get(kind, ())]
        for key in keys:
            if key.kind in _KINDS:
                slices = self._slice_service.lefts(key) if key.kind == SERVICE else [key]
                self._assign_beyond_sites(slices, frozenset(nodes))

    def on_kinds(self, _nodes: Iterable[str]) -> None:
        is_in_doubt = any(is_frozen(kind, self._desired.frozen) for kind in (POD, *_KINDS))
        if is_in_doubt != self._is_in_doubt:
            self._is_in_doubt = is_in_doubt
            self._desired.recheck_retained()

    def retains(self, node: str, key: Key, _uid: str) -> bool:
        """Nothing is removed while a reason to hold it may not be loaded. A retained Service keeps its slices."""
        if key.kind not in _KINDS or node not in self._cluster.nodes:
            return False
        if self._is_in_doubt:
            return True
        view = NodeView(self._desired, node)
        return any(
            (item := self._desired.items.get(service))
            and view.get(service) is None
            and view.is_retained(service, item.object_version.uid)
            for service in self._slice_service.rights(key)
        )

    def stored_before(self, key: Key) -> Iterable[Key]:
        """A kubelet makes a container's environment variables from the Services that it has at the time."""
        if key.kind != POD or key.namespace not in self._namespaces:
            return ()
        always = [KUBERNETES_SERVICE] if KUBERNETES_SERVICE in self._desired.items else []
        return [*always, *self._namespaces[key.namespace].by_kind.get(SERVICE, ())]

    def _site_of_node(self, node: str) -> str:
        return next(iter(self._labelled.rights(node)), node)

    def _leave_site(self, node: str, site: str) -> None:
        self._desired.remove_node(self._sites[site], node)
        if not self._sites[site].nodes:
            self._desired.release(self._sites.pop(site))

    def _set_kubelet(self, node: str, has_kubelet: bool) -> None:
        """The kinds are loaded only while some node has a kubelet."""
        was_in_use = bool(self._cluster.nodes)
        (self._desired.add_node if has_kubelet else self._desired.remove_node)(self._cluster, node)
        if self._cluster.nodes and not was_in_use:
            self._desired.add_key(self._cluster, KUBERNETES_SERVICE)
            self._infer_kubernetes_service()
            for kind_ref in _KIND_REFS:
                self._sources.use(kind_ref)
            for kind_ref in _KIND_REFS:
                self.on_lookup(kind_ref)
        elif was_in_use and not self._cluster.nodes:
            for assignment in (self._cluster, *self._beyond_sites.values()):
                self._desired.release(assignment)
            self._beyond_sites, self._slice_nodes, self._slice_service = {}, Relation(), Relation()
            for kind_ref in _KIND_REFS:
                self._sources.stop_using(kind_ref)

    def _infer_kubernetes_service(self) -> None:
        service_cidr = self._desired.items.get(DEFAULT_SERVICE_CIDR)
        if service_cidr and self._sources.is_unwatched(KUBERNETES_SERVICE):
            for item in infer_kubernetes_service(service_cidr):
                self._desired.put(item)
                self._desired.add_key(self._cluster, item.key)

    def _assign_slice(self, key: Key) -> None:
        source = self._sources.watched(ENDPOINT_SLICE)
        labels = source.labels_of(key) if source else None
        nodes = set(source.node_names_of(key)) if source else set()
        service = service_of(key.namespace, labels or {})
        services_before, services = self._slice_service.rights(key), {service} if service else set()
        self._slice_nodes.relate(key, nodes)
        self._slice_service.relate(key, services)

        before = self._sites_holding(key)
        sites = {self._sites[site] for site in set(map(self._site_of_node, nodes)) if site in self._sites}
        for site in before - sites:
            self._desired.remove_key(site, key)
        for site in sites - before:
            self._desired.add_key(site, key)
        self._set_variants(key, sites)

        affected = {key}
        if changed := (before ^ sites if services == services_before else before | sites):
            for one in services | services_before:
                slices = self._slice_service.lefts(one)
                affected.update(slices)
                for site in changed:
                    is_here = not site.keys.isdisjoint(slices)
                    (self._desired.add_key if is_here else self._desired.remove_key)(site, one)
        self._assign_beyond_sites(affected)

    def _sites_holding(self, key: Key) -> set[_Assignment]:
        return {
            one for one in self._desired.assignments_with(key) if isinstance(one, _Assignment) and one.site
        }

    def _wanted_slices(self, namespace: str) -> list[Key]:
        return [key for key in self._beyond_sites if key.namespace == namespace]

    def _assign_beyond_sites(self, slices: Iterable[Key], among: Set[str] | None = None) -> None:
        """`among` are the only nodes for which something has changed."""
        for key in slices:
            wanting = self._assignments_wanting(key)
            if wanting is None:
                if unwanted := self._beyond_sites.pop(key, None):
                    self._desired.release(unwanted)
                continue
            assignment = self._beyond_sites.setdefault(key, _Assignment())
            candidates = self._cluster.nodes if among is None else self._cluster.nodes & among
            nodes = set[str]().union(*(one.nodes & candidates for one in wanting))
            nodes.difference_update(*(site.nodes & candidates for site in self._sites_holding(key)))
            for node in (assignment.nodes if among is None else assignment.nodes & among) - nodes:
                self._desired.remove_node(assignment, node)
            if not nodes and not assignment.nodes:
                self._desired.remove_key(assignment, key)  # so that the slice's body can be dropped
            elif among is None or key not in assignment.keys:
                self._desired.add_key(assignment, key)
                self._set_variants(key, [assignment])
            for node in nodes - assignment.nodes:
                self._desired.add_node(assignment, node)

    def _assignments_wanting(self, key: Key) -> list[Assignment] | None:
        """Those whose nodes want the slice. None if no node can, until the slice or a policy or a pin changes."""
        if key not in self._desired.items:
            return None
        others = [one for one in self._desired.assignments_with(key) if not isinstance(one, _Assignment)]
        services = self._slice_service.rights(key)
        # An API server that stops takes its endpoint away, but a device serves its pods through that slice.
        if services and (NO_NODE in self._slice_nodes.rights(key) or KUBERNETES_SERVICE in services):
            return [*others, *self._desired.assignments_with(services.pop())]
        return others or None

    def _set_variants(self, key: Key, assignments: Collection[_Assignment]) -> None:
        """While the slice's body is being loaded there is no variant, and sessions keep the key pending."""
        whole = self._desired.items.get(key) if assignments else None
        variants = SliceVariants(whole, self._site_of_node) if whole and whole.body else None
        for one in assignments:
            previous = self._desired.variant(one, key)
            self._desired.set_variant(one, key, variants.for_site(one.site, previous) if variants else None)
