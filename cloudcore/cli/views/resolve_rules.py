"""Resolves the kinds in a policy's rules through discovery, once, for a command that has no CRD informer."""

from cloudcore.controllers.syncpolicy.policy import PolicySpec
from cloudcore.controllers.syncpolicy.rules import ResourceRule
from cloudcore.desired.kinds import KindRef, Problem, usable_kind
from cloudcore.kube.api import Api
from cloudcore.kube.discovery import ServedKind, match_kind, served_kinds
from cloudcore.kube.resources import Resource


class RuleResolver:
    def __init__(self, api: Api, system_namespace: str) -> None:
        self._api = api
        self._system_namespace = system_namespace
        self._served: dict[str, list[ServedKind]] = {}

    async def resource(self, kind_ref: KindRef) -> Resource | Problem:
        if kind_ref.api_version not in self._served:
            self._served[kind_ref.api_version] = await served_kinds(self._api, kind_ref.api_version)
        kind = usable_kind(kind_ref, match_kind(self._served[kind_ref.api_version], kind_ref.kind))
        return kind if isinstance(kind, Problem) else kind.resource

    async def rules(
        self, namespace: str, spec: PolicySpec
    ) -> tuple[dict[Resource, list[ResourceRule]], list[Problem]]:
        """Returns the usable rules by resource, and the problems of the others."""
        rules: dict[Resource, list[ResourceRule]] = {}
        problems = []
        for rule in spec.rules:
            resource = await self.resource(rule.kind_ref)
            if isinstance(resource, Problem):
                problems.append(resource)
            elif refusal := rule.refusal(namespace, resource, self._system_namespace):
                problems.append(refusal)
            else:
                rules.setdefault(resource, []).append(rule)
                problems += filter(None, [rule.not_watched(namespace, self._api.watches)])
        return rules, list(dict.fromkeys(problems))
