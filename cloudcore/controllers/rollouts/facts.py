"""Gathers what the leader's caches say of a rollout's objects and nodes."""

from collections.abc import Mapping

from cloudcore.controllers.jobs.schedule import NodeBudget
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.edits import Observed
from cloudcore.controllers.rollouts.history import History
from cloudcore.controllers.rollouts.node_steps import NodeFacts
from cloudcore.controllers.rollouts.pods import PodIndex
from cloudcore.controllers.rollouts.pulls import Pulls
from cloudcore.controllers.rollouts.snapshots import daemon_sets, differences
from cloudcore.controllers.rollouts.staging import Rollout
from cloudcore.controllers.rollouts.state import RolloutState
from cloudcore.controllers.rollouts.status import observed_from
from cloudcore.desired.kinds import LOADING, Problem
from proto.items import Key, is_frozen
from proto.sync.status_overlay import POD

_MAX_NAMED = 3


def outdated_pods(state: RolloutState, nodes: Mapping[str, NodeFacts]) -> list[str]:
    """Those from before the rollout's first revision. With OnDelete, nothing replaces them."""
    hashes, found = state.get(state.stable).pod_hashes, dict[str, list[str]]()
    for node, one in nodes.items():
        for pod in one.pods if node not in state.nodes else ():
            if hashes.get(pod.daemon_set) not in (None, pod.pod_hash) and pod.has_started:
                found.setdefault(pod.daemon_set, []).append(node)
    return [
        f"the pod of the DaemonSet {name} is out of date on {min(some)}{f' and {len(some) - 1} more' * (len(some) > 1)}"
        " until it is deleted, or the template changes"
        for name, some in sorted(found.items())[:_MAX_NAMED]
    ]


def cached_versions(context: RolloutContext, rollout: Rollout) -> Observed:
    desired = context.desired
    return {
        key: observed_from(
            key.kind, desired.items[key].object_version.version, staged.live_digest + source.authors_of(key)
        )
        for key in rollout.keys
        if (staged := desired.staged[key]).live_digest and (source := context.sources.watched(key.kind))
    }


def live_templates(context: RolloutContext, rollout: Rollout) -> dict[Key, str]:
    return {key: context.desired.staged[key].live_digest for key in daemon_sets(rollout.keys)}


def can_observe(context: RolloutContext, rollout: Rollout) -> bool:
    """False while the caches may lack a node or a pod, or lag behind an API server that cannot be reached."""
    kinds = (*rollout.state_rules, POD)
    problems = [source.informer.problem for source in map(context.sources.watched, kinds) if source]
    is_loaded = not any(is_frozen(kind, context.desired.frozen) for kind in kinds)
    return is_loaded and not any((context.nodes.informer.problem, *problems))


def unaware_replicas(nodes: Mapping[str, NodeFacts], rules_hash: str) -> list[Problem]:
    """A replica that lacks a rollout's rules would send an edit to its nodes, so the user must not edit yet."""
    silent = (
        name
        for name, one in nodes.items()
        if one.holds_objects
        and one.online is not False
        and not (one.report and one.report.rules_hash == rules_hash)
    )
    node = min(silent, default="")
    return [Problem(LOADING, f"the replica that serves {node} has not loaded this rollout")] if node else []


def node_facts(
    context: RolloutContext, rollout: Rollout, history: History, pods: PodIndex, pulls: Pulls
) -> dict[str, NodeFacts]:
    """Of each member: a node that holds one of the objects, has a pod of one, or is still on its way to a revision."""
    state, namespace, presence = history.state, rollout.name[0], context.presence
    holders, names = context.staging.holders(rollout), {key.name for key in daemon_sets(rollout.keys)}
    changed = differences(history.snapshots[state.stable], history.snapshots[state.revision])
    assignments = {one for key in changed for one in context.desired.assignments_with(key)}
    affected = set[str]().union(*(one.nodes for one in assignments))
    changed_names = {key.name for key in daemon_sets(changed)}
    facts = {}
    for node in context.nodes.edges.keys() & holders.union(pods.nodes_in(namespace), state.nodes):
        own = [
            p
            for p in pods.on(namespace, node)
            if p.daemon_set in names or not rollout.keys.isdisjoint(p.uses)
        ]
        if own or node in holders or node in state.nodes:
            device = presence.devices.get(node)
            facts[node] = NodeFacts(
                context.nodes.edges[node].labels,
                device.connected if device else None if presence.is_unseen(node) else False,
                device.revisions.get(state.uid) if device else None,
                own,
                node in affected or any(pod.daemon_set in changed_names for pod in own),
                pulls.result(state, node),
                node in holders,
                NodeBudget(context.nodes.edges[node].budget_wait, presence.pulls_over_link(node)),
                pulls.link_bytes(state, node),
            )
    return facts
