"""Reads EdgeRollouts, and decides whether a rollout's status is about the objects that the cluster has now."""

import math

from cloudcore.cli.views.resolve_rules import RuleResolver
from cloudcore.controllers.rollouts.candidates import read_candidates
from cloudcore.controllers.rollouts.status import observed_version
from cloudcore.desired.kinds import Problem
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import EDGE_ROLLOUTS
from cloudcore.summaries.rollout import Rollout, find_hold
from cloudcore.summaries.rollout_text import reported_progress
from cloudcore.summaries.wait_status import NOT_OBSERVED, WaitState, WaitStatus
from proto.items import Key

_CORRECTION_SECONDS = 7  # a stalled rollout reads its objects again within 5 s


async def list_rollouts(api: Api, namespace: str = "") -> list[Rollout]:
    """A cluster that release 0.1.0 has set up lacks the CRD, and so has none."""
    try:
        return [Rollout.parse(obj) async for obj in api.list_all(EDGE_ROLLOUTS.path(namespace))]
    except ApiError as error:
        if not error.gone:
            raise
        return []


async def readable_rollouts(api: Api) -> list[Rollout] | None:
    """Those of all namespaces. None if the caller may not list them."""
    try:
        return await list_rollouts(api)
    except ApiError as error:
        if error.status != 403:
            raise
        return None


async def rollout_progress(
    api: Api, rollout: Rollout, system_namespace: str, waited_seconds: float = math.inf
) -> WaitStatus:
    """Done or failed only if the objects, which are read after the status, are those that the status describes."""
    progress = reported_progress(rollout)
    if progress.state is WaitState.WAITING or isinstance(rollout.manifest.spec, Problem):
        return progress
    if progress.state is WaitState.FAILED and not rollout.has_failed_revision:
        # The status cannot show whether it follows a correction elsewhere, such as of a DaemonSet's strategy.
        return (
            progress._replace(state=WaitState.WAITING) if waited_seconds < _CORRECTION_SECONDS else progress
        )
    is_current = await _describes_cluster(api, rollout, RuleResolver(api, system_namespace))
    return progress if is_current else NOT_OBSERVED


async def failed_holder(
    api: Api, of_policy: WaitStatus, system_namespace: str, waited_seconds: float
) -> WaitStatus | None:
    """The end of a wait for a policy, if the rollout that holds one of its objects has failed."""
    if of_policy.state is not WaitState.WAITING or not (hold := find_hold(of_policy.message)):
        return None
    try:
        if (obj := await api.find(EDGE_ROLLOUTS.path(hold["namespace"], hold["name"]))) is None:
            return None
        progress = await rollout_progress(api, Rollout.parse(obj), system_namespace, waited_seconds)
    except ApiError as error:
        if error.status != 403:  # the rights that a wait for the policy needs are enough to go on waiting
            raise
        return None
    if progress.state is not WaitState.FAILED:
        return None
    message = f"{hold[0]}; {progress.message}"
    return of_policy._replace(state=WaitState.FAILED, message=message, failures=progress.failures)


async def _describes_cluster(api: Api, rollout: Rollout, resolver: RuleResolver) -> bool:
    namespace = rollout.manifest.reference.namespace
    reported = {Key(one.kind, namespace, one.name): one.observed for one in rollout.status.objects}
    live: dict[Key, str] = {}
    for rule in rollout.manifest.rules:
        if isinstance(resource := await resolver.resource(rule.kind_ref), Problem):
            return False
        async for obj in read_candidates(api, resource, namespace, rule):
            key = Key(resource.item_kind, namespace, obj["metadata"]["name"])
            if key in reported or rule.matches(key, obj["metadata"].get("labels") or {}):
                live[key] = observed_version(key.kind, obj)
    if any(observed != live.get(key, "") for key, observed in reported.items()):
        return False
    unreported = live.keys() - reported.keys()
    others = await list_rollouts(api, namespace) if unreported else []
    others = [one for one in others if one.manifest.name != rollout.manifest.name]
    return all(any(other.entry_of(key) for other in others) for key in unreported)
