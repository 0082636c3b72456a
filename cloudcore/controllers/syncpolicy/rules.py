"""A rule is one entry of a policy's `resources`. This parses, matches and serializes it. No I/O."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from cloudcore.desired.kind_source import is_withheld, withheld_problem
from cloudcore.desired.kinds import KindRef, Problem
from cloudcore.kube.resources import Resource
from cloudcore.kube.watch_namespaces import NOT_WATCHED, not_watched_message
from proto.items import Key
from proto.json_struct import Json
from proto.selectors import Selector


class ResourceRule(NamedTuple):
    kind_ref: KindRef
    selector: Selector
    names: frozenset[str] | None
    namespaces: frozenset[str] | None

    def matches(self, key: Key, labels: Mapping[str, str]) -> bool:
        return (
            (self.names is None or key.name in self.names)
            and (self.namespaces is None or key.namespace in self.namespaces)
            and self.selector.matches(labels)
        )

    def refusal(self, namespace: str, resource: Resource, system_namespace: str) -> Problem | None:
        """Why a policy in this namespace may not use the rule, or None if it may."""
        if namespace and not resource.namespaced:
            message = f"{resource.kind} is cluster-scoped: select it with a ClusterSyncPolicy"
            return Problem("WrongScope", message)
        if self.namespaces and not resource.namespaced:
            return Problem("WrongScope", f"{resource.kind} is cluster-scoped: leave out `namespaces`")
        if is_withheld(Key(resource.item_kind, namespace, ""), system_namespace):
            return withheld_problem(system_namespace)
        return None

    def not_watched(self, namespace: str, watches: Callable[[str], bool]) -> Problem | None:
        """Names the rule's namespaces that cloudcore does not watch. It still applies to its other ones."""
        names = [name for name in self.namespaces or [namespace] if not watches(name)]
        return Problem(NOT_WATCHED, not_watched_message(names)) if names else None


def whole_kind(kind_ref: KindRef) -> ResourceRule:
    return ResourceRule(kind_ref, Selector(), None, None)


def parse_rule(entry: Json, where: str) -> ResourceRule:
    return ResourceRule(
        KindRef(entry["apiVersion"], entry["kind"]),
        parse_selector(entry.get("selector") or {}, f"{where}.selector"),
        frozenset(entry["names"]) if "names" in entry else None,
        frozenset(entry["namespaces"]) if "namespaces" in entry else None,
    )


def parse_selector(spec: Json, where: str) -> Selector:
    try:
        return Selector.from_spec(spec)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error


def rule_entry(rule: ResourceRule) -> Json:
    """The inverse of `parse_rule`. Equal rules give equal entries."""
    entry: Json = {"apiVersion": rule.kind_ref.api_version, "kind": rule.kind_ref.kind}
    if requirements := sorted(
        (key, operator, sorted(values)) for key, operator, values in rule.selector.requirements
    ):
        expressions = [
            {"key": key, "operator": operator, "values": values} for key, operator, values in requirements
        ]
        entry["selector"] = {"matchExpressions": expressions}
    filters = {"names": rule.names, "namespaces": rule.namespaces}
    return entry | {field: sorted(values) for field, values in filters.items() if values is not None}
