"""The pods on edge nodes, as far as a rollout cares about them."""

from collections.abc import Callable, Collection, Iterator, Set
from typing import NamedTuple

import msgspec

from cloudcore.controllers.jobs.budget_waits import may_wait_for_image
from cloudcore.controllers.pods.references import CONFIG_MAP, SECRET, references
from cloudcore.controllers.pods.withheld import why_withheld
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.source_manager import SourceManager
from cloudcore.kube.conditions import find_condition
from cloudcore.kube.resources import DAEMON_SETS
from kubetether.logs import printable
from proto.items import Key
from proto.json_struct import Json
from proto.sync.status_overlay import POD, has_ended

POD_HASH_LABEL = "controller-revision-hash"
_REFERENCE_FIELDS = {
    f"{prefix}{suffix}": kind
    for prefix, kind in (("configMap", CONFIG_MAP), ("secret", SECRET))
    for suffix in ("", "Ref", "KeyRef")
}


class Pod(NamedTuple):
    key: Key
    uid: str
    controller: str = ""  # as Kind/name; without one, nothing would replace the pod
    pod_hash: str = ""
    has_started: bool = True
    is_terminating: bool = False
    trouble: str = ""  # why it is not Ready
    restarts: int = 0
    uses: Set[Key] = frozenset()
    mounts: Set[Key] = frozenset()  # as files that the kubelet updates
    reads_at_start: Set[Key] = frozenset()
    is_about_to_read: bool = False  # each container that has some of those is yet to start, or to start again
    images: Set[str] = frozenset()
    pull_secrets: tuple[str, ...] = ()
    requires: Set[tuple[Key, str]] = frozenset()  # to start: each object with one of its keys, or with ""
    may_wait_for_image: bool = False

    @property
    def daemon_set(self) -> str:
        kind, _, name = self.controller.partition("/")
        return name if kind == DAEMON_SETS.kind else ""


def _controller_of(pod: Json) -> Json:
    return next((one for one in pod["metadata"].get("ownerReferences") or () if one.get("controller")), {})


def daemon_set_of(pod: Json) -> str:
    owner = _controller_of(pod)
    is_ours = (owner.get("apiVersion"), owner.get("kind")) == (DAEMON_SETS.api_version, DAEMON_SETS.kind)
    return str(owner["name"]) if is_ours else ""


def pod_hash_of(pod: Json) -> str:
    return str((pod["metadata"].get("labels") or {}).get(POD_HASH_LABEL, ""))


def containers_of(spec: Json) -> list[Json]:
    return [*(spec.get("initContainers") or ()), *spec["containers"]]


def pull_secrets_of(spec: Json) -> tuple[str, ...]:
    return tuple(one["name"] for one in spec.get("imagePullSecrets") or () if one.get("name"))


def read_pod(key: Key, pod: Json) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}

    def named_by(**part: object) -> set[Key]:
        return references({"metadata": metadata, "spec": part}, lambda _: None).needed

    volumes = {volume["name"]: named_by(volumes=[volume]) for volume in spec.get("volumes") or ()}
    mounts, at_start, readers = set[Key](), set[Key](), set[str]()
    for container in containers_of(spec):
        read_once = named_by(containers=[container])
        keeps_running = container in spec["containers"] or container.get("restartPolicy") == "Always"
        for mount in container.get("volumeMounts") or ():
            is_updated = keeps_running and not (mount.get("subPath") or mount.get("subPathExpr"))
            (mounts if is_updated else read_once).update(volumes.get(mount["name"], ()))
        if read_once:
            at_start |= read_once
            readers.add(container["name"])
    owner = _controller_of(pod)
    containers = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
    return Pod(
        key,
        metadata["uid"],
        f"{owner['kind']}/{owner['name']}" if owner else "",
        pod_hash_of(pod),
        "startTime" in status,
        "deletionTimestamp" in metadata,
        _trouble(status, containers),
        sum(container.get("restartCount", 0) for container in containers),
        named_by(**spec),
        mounts,
        at_start,
        readers <= {one["name"] for one in containers if not _has_read(one)},
        {container["image"] for container in containers_of(spec)},
        pull_secrets_of(spec),
        set(_required(key.namespace, spec)),
        may_wait_for_image(status),
    )


def _required(namespace: str, spec: Json) -> Iterator[tuple[Key, str]]:
    volumes = spec.get("volumes") or ()
    sources = [
        *volumes,
        *(one for volume in volumes for one in (volume.get("projected") or {}).get("sources") or ()),
    ]
    for container in containers_of(spec):
        sources += container.get("envFrom") or ()
        sources += (variable.get("valueFrom") or {} for variable in container.get("env") or ())
    for source in sources:
        for field, kind in _REFERENCE_FIELDS.items():
            if (named := source.get(field)) and not named.get("optional"):
                key = Key(kind, namespace, named.get("name") or named.get("secretName", ""))
                yield from ((key, item.get("key", "")) for item in named.get("items") or [named])


def _has_read(container: Json) -> bool:
    """From its status. An init container that has succeeded does not run again."""
    state = container.get("state") or {}
    return "running" in state or (state.get("terminated") or {}).get("exitCode") == 0


def _trouble(status: Json, containers: list[Json]) -> str:
    if find_condition(status, "Ready").get("status") == "True":
        return ""
    for container in containers:
        state = container.get("state") or {}
        if container.get("ready") or (state.get("waiting") or {}).get("reason") == "PodInitializing":
            continue
        stopped = state.get("waiting") or state.get("terminated") or {}
        cause = ": ".join(filter(None, (stopped.get("reason"), stopped.get("message"))))
        return printable(f"container {container['name']}: {cause or 'its probes have not passed'}", 300)
    return printable(
        status.get("message") or ("it is starting" if "startTime" in status else "it has not started"), 300
    )


class PodIndex:
    """The long-running pods in some namespaces, by node. A Job's pods come and go, so they are left out."""

    def __init__(
        self,
        sources: SourceManager,
        nodes: NodeCache,
        system_namespace: str,
        on_change: Callable[[str], None],
    ) -> None:
        """`on_change` gets the namespace."""
        self._sources = sources
        self._nodes = nodes
        self._system_namespace = system_namespace
        self._on_change = on_change
        self._pods: dict[str, dict[str, dict[Key, Pod]]] = {}  # by namespace and node
        self._node_of: dict[Key, str] = {}

    def follow(self, namespaces: Set[str]) -> None:
        for namespace in self._pods.keys() - namespaces:
            for key in (key for pods in self._pods.pop(namespace).values() for key in pods):
                del self._node_of[key]
        for namespace in namespaces - self._pods.keys():
            self._pods[namespace] = {}
            source = self._sources.watched(POD)
            for key, _ in source.objects(namespace) if source else ():
                self.on_item(key)

    def nodes_in(self, namespace: str) -> Collection[str]:
        return self._pods.get(namespace, {}).keys()

    def on(self, namespace: str, node: str) -> Collection[Pod]:
        return self._pods.get(namespace, {}).get(node, {}).values()

    def on_node(self, name: str) -> None:
        """Call this when the node may have begun or ceased to take pods."""
        source = self._sources.watched(POD)
        for key in [key for namespace in self._pods if source for key, _ in source.objects(namespace)]:
            if source and name in source.node_names_of(key):
                self.on_item(key)

    def on_item(self, key: Key) -> None:
        if key.kind != POD or (by_node := self._pods.get(key.namespace)) is None:
            return
        before = None
        if node := self._node_of.pop(key, ""):
            before = by_node[node].pop(key)
            if not by_node[node]:
                del by_node[node]
        pod = None
        if (obj := self._read(key)) is not None:
            node = self._node_of[key] = obj["spec"]["nodeName"]
            pod = by_node.setdefault(node, {})[key] = read_pod(key, obj)
        if pod != before:
            self._on_change(key.namespace)

    def _read(self, key: Key) -> Json | None:
        source = self._sources.watched(POD)
        node = (
            next(filter(None, map(self._nodes.edges.get, source.node_names_of(key))), None)
            if source
            else None
        )
        item = source.item_of(key) if source else None
        if node is None or not node.has_kubelet or item is None or not item.body:
            return None
        pod = msgspec.json.decode(item.body, type=Json)
        is_ignored = has_ended(pod) or pod["spec"].get("restartPolicy", "Always") != "Always"
        return None if is_ignored or why_withheld(pod, node, self._system_namespace) else pod
