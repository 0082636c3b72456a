"""Works out why an object is assigned to a node, or is not, from the API server alone.

It applies the same rules as the controllers. Its strings are values in `-o json`, so they must not change;
`why_text` words them for people.
"""

from collections.abc import Iterator, Mapping

from cloudcore.cli.views.explanation import KUBELET, OWN_NODE, WOULD_ASSIGN, Explanation, NearMiss
from cloudcore.cli.views.resolve_rules import RuleResolver
from cloudcore.cli.views.why_delivery import explain_delivery
from cloudcore.cli.views.why_rollouts import RolloutExplainer
from cloudcore.cli.views.why_services import (
    endpoint_warning,
    endpoints_elsewhere,
    followed_service,
    needs_service,
    site_nodes,
)
from cloudcore.controllers.apps.children import SERVICES
from cloudcore.controllers.objectsync.pins import missing_object_message, pin_target, spec_problem
from cloudcore.controllers.objectsync.resource import (
    RECEIPT_LABEL,
    object_sync_resource,
    parse_object_sync,
)
from cloudcore.controllers.pods.dependencies import CLUSTER_WIDE_KINDS
from cloudcore.controllers.pods.references import (
    CONFIG_MAP,
    SECRET,
    VOLUME,
    VOLUME_CLAIM,
    only_for_pulls,
    references,
)
from cloudcore.controllers.pods.withheld import why_withheld
from cloudcore.controllers.sync_conditions import NODES_LAGGING
from cloudcore.controllers.syncpolicy.applied import read_applied
from cloudcore.controllers.syncpolicy.policy import PolicyManifest, PolicySpec, parse_manifest
from cloudcore.controllers.syncpolicy.rules import ResourceRule
from cloudcore.controllers.syncpolicy.status_text import STATUS_ACCEPTED
from cloudcore.desired.kind_source import is_withheld, withheld_problem
from cloudcore.desired.kinds import KindRef, Problem
from cloudcore.desired.nodes import Node, parse_node
from cloudcore.desired.placement import NO_NODE, node_names_of
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import find_condition
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import NO_KUBELET_ANNOTATION
from cloudcore.kube.resources import (
    CLUSTER_OBJECT_SYNCS,
    CLUSTER_SYNC_POLICIES,
    NODES,
    PODS,
    SYNC_POLICIES,
    Resource,
)
from cloudcore.kube.watch_namespaces import NOT_WATCHED, not_watched_message
from cloudcore.summaries.wait_status import current_status
from proto.items import Key, split_kind
from proto.json_struct import Json
from proto.selectors import Selector
from proto.sync.services import SERVICE, SERVICE_NAME_LABEL
from proto.sync.status_overlay import ENDPOINT_SLICE

_POD_KINDS = (PODS.item_kind, CONFIG_MAP, SECRET, VOLUME_CLAIM, VOLUME)
_NO_KUBELET = "no kubelet has run on the node"
_SERVICE_NOT_NEEDED = "the node has no pod in its namespace, and none of its endpoints is in the node's site"
_KUBELET_FORBIDDEN = f"the Node has the annotation {NO_KUBELET_ANNOTATION}, so it takes no pods"


class Explainer:
    def __init__(self, api: Api, resource: Resource, key: Key, system_namespace: str) -> None:
        self._api = api
        self._resource = resource
        self._key = key
        self._system_namespace = system_namespace
        self._resolver = RuleResolver(api, system_namespace)
        self._explanation = Explanation()
        self._rollouts = RolloutExplainer(api, key, self._explanation)
        self._owns_status = False
        self._pulling_pods: set[str] = set()  # those that need the object only as a pull Secret
        self._volumes: dict[Key, Json | None] = {}  # PersistentVolumes and PersistentVolumeClaims

    async def explain(self, node_name: str) -> Explanation:
        """Raises ApiError if no reason was found and a forbidden read may hide one."""
        explanation, key = self._explanation, self._key
        obj = await self._api.find(self._resource.path(key.namespace, key.name))
        found = await self._api.find(NODES.path(name=node_name))
        node = parse_node(found) if found else None
        if obj is None:
            explanation.obstacles.append(f"there is no {key}")
        if is_withheld(key, self._system_namespace):
            explanation.obstacles.append(withheld_problem(self._system_namespace).message)
        if not self._api.watches(key.namespace):
            explanation.obstacles.append(not_watched_message([key.namespace]))
        if node is None:
            explanation.obstacles.append(f"there is no Node {node_name}")
        elif not node.fingerprint:
            explanation.obstacles.append(
                f"{node_name} is not an edge node: it did not come by `edgecore join`"
            )
        if node is None or not node.fingerprint:
            return explanation

        if key == node.item.key:
            explanation.reasons.append(OWN_NODE)
        refusal = None
        for check in (self._pins, self._policies, self._kubelet, self._rollout, self._delivery):
            try:
                await check(node, obj)
            except ApiError as error:
                if error.status != 403:
                    raise
                explanation.unchecked.append(error.message)
                refusal = refusal or (None if check in (self._rollout, self._delivery) else error)
        if refusal and not explanation.reasons and not explanation.obstacles:
            raise refusal
        return explanation

    def _add_candidate(self, source: str, causes: list[str]) -> None:
        if causes or self._explanation.obstacles:
            self._explanation.near_misses.append(NearMiss(source, "; ".join(causes) or WOULD_ASSIGN))
        else:
            self._explanation.reasons.append(source)

    async def _pins(self, node: Node, obj: Json | None) -> None:
        key = self._key
        for records in dict.fromkeys([object_sync_resource(key.namespace), CLUSTER_OBJECT_SYNCS]):
            for found in await self._list(records, key.namespace, labelSelector=f"!{RECEIPT_LABEL}"):
                pin = parse_object_sync(found)
                has_uid = bool(obj and pin.object_uid == obj["metadata"]["uid"])
                if pin.node != node.name or not (has_uid or pin.object_name == key.name):
                    continue
                source = _title(records, pin.namespace, pin.name)
                resource = spec_problem(pin) or await self._resolver.resource(
                    KindRef(pin.api_version, pin.kind)
                )
                if isinstance(resource, Problem):
                    self._add_candidate(source, [resource.message])
                    if has_uid and pin.namespace == key.namespace:
                        self._explanation.frozen.append(f"{source}: {resource.message}")
                elif resource == self._resource and pin.object_name == key.name:
                    problem = pin_target(pin, resource, self._system_namespace).problem
                    causes = [problem.message] if problem else []
                    if obj and pin.object_uid != obj["metadata"]["uid"]:
                        causes.append(f"it pins an earlier object of this name, of UID {pin.object_uid}")
                    self._add_candidate(source, causes)
                elif has_uid and pin.is_edited_pin and pin.namespace == key.namespace:
                    named = await self._api.find(resource.path(key.namespace, pin.object_name))
                    if not named or named["metadata"]["uid"] != pin.object_uid:
                        self._explanation.frozen.append(f"{source}: {missing_object_message(pin)}")

    async def _policies(self, node: Node, obj: Json | None) -> None:
        for resource in [SYNC_POLICIES] * bool(self._key.namespace) + [CLUSTER_SYNC_POLICIES]:
            for policy in await self._list(resource, self._key.namespace):
                await self._policy(policy, node, obj)

    async def _policy(self, policy: Json, node: Node, obj: Json | None) -> None:
        manifest, key = parse_manifest(policy), self._key
        resource, namespace, name, _ = manifest.reference
        source = _title(resource, namespace, name)
        if isinstance(manifest.spec, Problem):
            self._add_candidate(source, [manifest.spec.message])
            return
        all_rules, problems = await self._resolver.rules(namespace, manifest.spec)
        rules = all_rules.get(self._resource, [])
        labels = (obj["metadata"].get("labels") if obj else None) or {}
        has_object = any(rule.matches(key, labels) for rule in rules)
        has_node = manifest.spec.nodes.matches(node.labels)
        frozen = (
            rule
            for rule in _frozen_rules(manifest, manifest.spec, all_rules)
            if str(rule.kind_ref) == key.kind
        )
        if obj and has_node and any(rule.matches(key, labels) for rule in frozen):
            self._explanation.frozen.append(f"{source}: {'; '.join(problem.message for problem in problems)}")
        matching = [rule for rule in rules if rule.matches(key, labels)]
        elsewhere = [_unmet_node_field(rule, obj, node.name) for rule in matching]
        if has_object and has_node:
            owns_status = any(
                rule.status_seconds and not unmet for rule, unmet in zip(matching, elsewhere, strict=True)
            )
            self._owns_status |= owns_status
            self._add_candidate(source, list(dict.fromkeys(elsewhere)) if all(elsewhere) else [])
            synced = find_condition(current_status(policy), "Synced")
            if synced.get("status") == "False" and synced.get("reason") not in (NODES_LAGGING, NOT_WATCHED):
                self._add_candidate(source, [f"it has a problem: {synced.get('message', '')}"])
            accepted = find_condition(current_status(policy), STATUS_ACCEPTED)
            if owns_status and accepted.get("status") == "False":
                self._explanation.warnings.append(
                    f"{source} reports a refused status: {accepted.get('message', '')}"
                )
        elif has_object:
            lacks = "; ".join(_unmet(manifest.spec.nodes, node.labels))
            self._add_candidate(source, [f"it selects the object but not the node: {lacks}"])
        elif has_node:
            # An unwatched namespace is either the object's, and so an obstacle, or has no bearing on it.
            causes = [problem.message for problem in problems if problem.reason != NOT_WATCHED]
            if rules and obj:
                closest = min((list(_unmet_rule(rule, key, labels)) for rule in rules), key=len)
                causes.insert(0, f"it selects the node but not the object: {'; '.join(closest)}")
            if causes:
                self._add_candidate(source, causes)

    async def _kubelet(self, node: Node, obj: Json | None) -> None:
        key, causes = (
            self._key,
            [] if node.has_kubelet else [_KUBELET_FORBIDDEN if node.no_kubelet else _NO_KUBELET],
        )
        if key.kind in CLUSTER_WIDE_KINDS:
            self._add_candidate(KUBELET, causes)
        elif key.kind == SERVICE:
            needed = await needs_service(self._api, node, key, self._system_namespace)
            self._add_candidate(KUBELET, causes + ([] if needed else [_SERVICE_NOT_NEEDED]))
            if obj and node.has_kubelet and (warning := await endpoint_warning(self._api, node, obj)):
                self._explanation.warnings.append(f"it leads nowhere on the node: {warning}")
        elif key.kind == ENDPOINT_SLICE and obj:
            self._add_candidate(KUBELET, causes + await self._why_unused(node, obj))
        elif key.kind in _POD_KINDS:
            for pod in await self._list(PODS, "", fieldSelector=f"spec.nodeName={node.name}"):
                namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
                if key == Key(PODS.item_kind, namespace, name) or key in await self._needs(pod):
                    withheld = why_withheld(pod, node, self._system_namespace)
                    withheld = withheld or await self._rollouts.why_withheld(node.name, pod)
                    self._add_candidate(_title(PODS, namespace, name), [*causes, *filter(None, [withheld])])
                    if key in only_for_pulls(pod, self._volumes.get):
                        self._pulling_pods.add(_title(PODS, namespace, name))
            if obj and key.kind == PODS.item_kind and (place := obj["spec"].get("nodeName")) != node.name:
                self._add_candidate(KUBELET, [f"the pod is bound to {place or 'no node yet'}"])

    async def _why_unused(self, node: Node, endpoint_slice: Json) -> list[str]:
        names = node_names_of(ENDPOINT_SLICE, endpoint_slice)
        if (await site_nodes(self._api, node)).intersection(names):
            return []
        if (service := followed_service(endpoint_slice)) is None:
            lacks_label = f"it lacks the label {SERVICE_NAME_LABEL}"
            return [lacks_label if NO_NODE in names else endpoints_elsewhere(node, [endpoint_slice])]
        of_service = await Explainer(self._api, SERVICES, service, self._system_namespace).explain(node.name)
        causes = "; ".join(of_service.obstacles) or f"the node is not sent {service}"
        return [] if of_service.reasons else [f"it follows its label {SERVICE_NAME_LABEL}, and {causes}"]

    async def _needs(self, pod: Json) -> set[Key]:
        while True:
            needed, consulted = references(pod, self._volumes.get)
            unread = consulted - self._volumes.keys()
            if not unread or self._key.kind not in (SECRET, VOLUME):
                return needed
            for key in unread:
                resource = await self._resolver.resource(KindRef(*split_kind(key.kind)))
                path = None if isinstance(resource, Problem) else resource.path(key.namespace, key.name)
                self._volumes[key] = await self._api.find(path) if path else None

    async def _rollout(self, node: Node, obj: Json | None) -> None:
        await self._rollouts.explain(node.name, obj)

    async def _delivery(self, node: Node, obj: Json | None) -> None:
        await explain_delivery(
            self._api,
            self._explanation,
            self._key,
            node,
            obj,
            owns_status=self._owns_status,
            only_for_pulls=self._pulling_pods.issuperset(self._explanation.reasons),
        )

    async def _list(self, resource: Resource, namespace: str, **selectors: str) -> list[Json]:
        return [obj async for obj in self._api.list_watched(resource, namespace, **selectors)]


def _title(resource: Resource, namespace: str, name: str) -> str:
    return f"{resource.kind} {namespace}/{name}" if namespace else f"{resource.kind} {name}"


def _frozen_rules(
    manifest: PolicyManifest, spec: PolicySpec, usable: Mapping[Resource, list[ResourceRule]]
) -> tuple[ResourceRule, ...]:
    """The rules that the policy had applied before an edit replaced them with a kind that cannot be resolved."""
    applied = read_applied(manifest.status, manifest.generation, spec.rules)
    resolved = [
        rule._replace(kind_ref=KindRef(resource.api_version, resource.kind))
        for resource, rules in usable.items()
        for rule in rules
    ]
    unresolved = {rule for rule in spec.rules if not any(rule in rules for rules in usable.values())}
    return applied.after(resolved, unresolved, frozenset()).frozen if applied else ()


def _unmet_node_field(rule: ResourceRule, obj: Json | None, node: str) -> str:
    if obj is None or rule.node_field is None or (named := rule.node_field.node_in(obj)) == node:
        return ""
    return f"its nodeField, {rule.node_field.text}, names {repr(named[:253]) if named else 'no node'}"


def _unmet_rule(rule: ResourceRule, key: Key, labels: Mapping[str, str]) -> Iterator[str]:
    if not rule._replace(selector=Selector(), namespaces=None).matches(key, labels):
        yield "its name is not in `names`"
    if not rule._replace(selector=Selector(), names=None).matches(key, labels):
        yield "its namespace is not in `namespaces`"
    yield from _unmet(rule.selector, labels)


def _unmet(selector: Selector, labels: Mapping[str, str]) -> Iterator[str]:
    for need in sorted(selector.requirements, key=lambda need: (need.key, need.operator)):
        if need.matches(labels):
            continue
        values = " or ".join(sorted(need.values))
        if need.key not in labels:
            yield f"the label {need.key}{f'={values}' if need.values else ''} is missing"
        elif need.operator == "In":
            yield f"the label {need.key} is {labels[need.key]!r}, not {values}"
        else:
            yield f"the label {need.key}={labels[need.key]} rules it out"
