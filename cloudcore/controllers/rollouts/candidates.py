"""Reads from the API server the objects that one of a rollout's rules may select."""

from collections.abc import AsyncIterator

from cloudcore.controllers.syncpolicy.rules import ResourceRule
from cloudcore.kube.api import Api
from cloudcore.kube.resources import Resource
from proto.json_struct import Json


async def read_candidates(
    api: Api, resource: Resource, namespace: str, rule: ResourceRule
) -> AsyncIterator[Json]:
    """Whatever their labels."""
    if rule.names is None:
        async for obj in api.list_all(resource.path(namespace)):
            yield obj
    for name in rule.names or ():
        if found := await api.find(resource.path(namespace, name)):
            yield found
