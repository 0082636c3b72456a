"""Parses an EdgeRollout. No I/O."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from cloudcore.controllers.annotations import REQUEST_ANNOTATION
from cloudcore.controllers.jobs.options import InvalidJob, Window, is_paused, parse_window, read_tolerance
from cloudcore.controllers.syncpolicy.rules import ResourceRule, parse_rule, parse_selector
from cloudcore.desired.kinds import Problem
from cloudcore.kube.events import ObjectReference
from cloudcore.kube.informer import Name
from cloudcore.kube.resources import DAEMON_SETS, EDGE_ROLLOUTS, Resource, own_crd_at
from proto.items import Key, split_kind
from proto.json_struct import Json
from proto.selectors import Selector

# A controller in the cluster acts on a change of these at once, whichever version a node holds.
_UNSTAGED_GROUPS = ("apps", "batch", "discovery.k8s.io")
_UNSTAGED_CORE_KINDS = ("Pod", "ReplicationController", "Service", "Endpoints", "PersistentVolumeClaim")


class Wave(NamedTuple):
    selector: Selector | None = None
    limit: str = ""  # a number, or a percentage

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.selector is None or self.selector.matches(labels)

    def size_among(self, nodes: int) -> int:
        """How many of the nodes that the selector matches are in this wave or an earlier one."""
        if self.limit.endswith("%"):
            return math.ceil(nodes * int(self.limit[:-1]) / 100)
        return int(self.limit or nodes)


class RolloutSpec(NamedTuple):
    rules: tuple[ResourceRule, ...]
    waves: tuple[Wave, ...] = (Wave(),)  # with the implied last one
    soak_seconds: int = 0
    timeout_seconds: int = 600
    tolerance: str = "0"
    rolls_back: bool = True
    restarts_pods: bool = False
    window: Window | None = None
    history_limit: int = 10


class Manifest(NamedTuple):
    """A rollout as the API server has it."""

    reference: ObjectReference
    resource_version: str
    generation: int
    created_at: str
    rules: tuple[ResourceRule, ...]  # even if another part of the spec is invalid
    spec: RolloutSpec | Problem
    paused: bool
    request: str
    status: Json

    @property
    def name(self) -> Name:
        return self.reference.namespace, self.reference.name

    @property
    def intent(self) -> object:
        """Changes with all that a user may edit, and not with the status."""
        return self.reference, self.generation, self.paused, self.request


def title_of(name: Name) -> str:
    return f"{EDGE_ROLLOUTS.kind} {'/'.join(name)}"


def title_of_object(key: Key) -> str:
    return f"the {split_kind(key.kind)[1]} {key.name}"


def parse_manifest(obj: Json) -> Manifest:
    metadata, rules = obj["metadata"], tuple[ResourceRule, ...]()
    annotations = metadata.get("annotations") or {}
    spec: RolloutSpec | Problem
    try:
        rules = parse_rules(obj["spec"]["resources"])
        spec = _parse_spec(obj["spec"], rules)
    except (ValueError, InvalidJob) as error:
        spec = Problem("InvalidSpec", str(error))
    return Manifest(
        ObjectReference(EDGE_ROLLOUTS, metadata["namespace"], metadata["name"], metadata["uid"]),
        metadata["resourceVersion"],
        metadata["generation"],
        metadata["creationTimestamp"],
        rules,
        spec,
        is_paused(annotations),
        annotations.get(REQUEST_ANNOTATION, "")[:200],
        obj.get("status") or {},
    )


def parse_rules(entries: list[Json]) -> tuple[ResourceRule, ...]:
    return tuple(parse_rule(entry, f"spec.resources[{at}]") for at, entry in enumerate(entries))


def kind_refusal(
    rule: ResourceRule, namespace: str, resource: Resource, system_namespace: str
) -> Problem | None:
    """Why a rollout in this namespace cannot stage the rule's kind, or None if it can."""
    if not resource.namespaced:
        return Problem(
            "WrongScope", f"{resource.kind} is cluster-scoped, and a rollout stages only its own namespace"
        )
    is_core = not resource.group and resource.kind in _UNSTAGED_CORE_KINDS
    if resource != DAEMON_SETS and (
        is_core or resource.group in _UNSTAGED_GROUPS or own_crd_at(resource.path())
    ):
        remedy = "; to update pods in waves, use a DaemonSet" if resource.group == DAEMON_SETS.group else ""
        message = f"{resource.kind} cannot be staged, because the cluster acts on its changes at once{remedy}"
        return Problem("UnsupportedKind", message)
    return rule.refusal(namespace, resource, system_namespace)


def _parse_spec(spec: Json, rules: tuple[ResourceRule, ...]) -> RolloutSpec:
    """The CRD supplies the defaults."""
    waves = [
        Wave(
            parse_selector(wave["selector"], f"spec.waves[{at}].selector") if "selector" in wave else None,
            str(wave.get("limit", "")),
        )
        for at, wave in enumerate(spec.get("waves") or ())
    ]
    return RolloutSpec(
        rules,
        (*waves, Wave()),
        spec["soakSeconds"],
        spec["timeoutSeconds"],
        _read_tolerance(spec),
        spec["onFailure"] == "Rollback",
        spec["restartPods"],
        parse_window(spec["window"], "spec.window") if spec.get("window") else None,
        spec["revisionHistoryLimit"],
    )


def _read_tolerance(spec: Json) -> str:
    """The CRD admits a percentage too, as for a wave's limit."""
    share = spec["failureTolerate"]
    if isinstance(share, str) and share.endswith("%"):
        return format(Decimal(share[:-1]) / 100, "f")
    return read_tolerance(spec, "0")
