"""Checks a rollout's spec against the leader's caches: its mistakes, its conflicts, and what matches nothing."""

from collections.abc import Iterator, Mapping

from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.node_steps import NodeFacts
from cloudcore.controllers.rollouts.snapshots import daemon_sets, updates_on_delete
from cloudcore.controllers.rollouts.spec import Manifest, RolloutSpec, kind_refusal, title_of, title_of_object
from cloudcore.controllers.rollouts.staging import Rollout
from cloudcore.controllers.rollouts.status import NOTHING_SELECTED
from cloudcore.desired.kinds import LOADING, Problem
from proto.items import split_kind

_MAX_NAMED = 3


def spec_problems(context: RolloutContext, manifest: Manifest, rollout: Rollout) -> list[Problem]:
    problems = [manifest.spec] if isinstance(manifest.spec, Problem) else []
    for rule in manifest.rules:
        source, problem, *_ = context.sources.lookup(rule.kind_ref)
        refusal = source and kind_refusal(rule, rollout.name[0], source.resource, context.system_namespace)
        problems += filter(None, [refusal or problem])
    for key in sorted(rollout.keys):
        item = context.desired.items.get(key)
        if item and not item.loaded:
            problems.append(Problem(LOADING, "reading the objects"))
        elif item and daemon_sets([key]) and not updates_on_delete(item.body):
            message = (
                f"the DaemonSet {key.name} updates all its pods by itself: set its updateStrategy to OnDelete"
            )
            problems.append(Problem("NeedsOnDelete", message))
    problems = problems or _mistyped_entries(context, rollout)
    return sorted(dict.fromkeys(problems), key=lambda problem: problem.reason == LOADING)


def _mistyped_entries(context: RolloutContext, rollout: Rollout) -> list[Problem]:
    """A typo in a name must not release the object that it was meant to select."""
    dropped = context.staging.deselected(rollout)
    if not (dropped and (entries := _unmatched_entries(context, rollout))):
        return []
    message = (
        f"it no longer selects {title_of_object(dropped[0])}, and {entries[0]}: correct or remove that entry"
    )
    return [Problem(NOTHING_SELECTED, message)]


def _unmatched_entries(context: RolloutContext, rollout: Rollout) -> list[str]:
    notes, candidates = [], rollout.keys | rollout.shared
    for kind, rules in rollout.spec_rules.items():
        labels = {key: context.staging.last_labels(key) for key in candidates if key.kind == kind}
        note = f"an entry selects no {split_kind(kind)[1]}"
        for rule in rules:
            names = {key.name for key in labels if rule.matches(key, labels[key])}
            missing = sorted(set(rule.names or ()) - names)
            notes += [f"{note} named {name}" for name in missing] or ([] if names else [note])
    return notes[:_MAX_NAMED]


def conflicts(context: RolloutContext, rollout: Rollout) -> Iterator[tuple[bool, str]]:
    """For each object that another rollout selects too: whether the other has it, and that in words."""
    for key in sorted(rollout.shared):
        claimants = context.staging.claimants(key, context.staging.live_labels(key))
        what = title_of_object(key)
        for other in [one for one in claimants if one is not rollout][:1]:
            if key in rollout.keys:
                yield False, f"{title_of(other.name)} selects {what} too, which this rollout keeps"
            else:
                yield True, f"{what} is staged by {title_of(other.name)}, so this rollout leaves it out"


def unmatched(
    context: RolloutContext, spec: RolloutSpec, rollout: Rollout, nodes: Mapping[str, NodeFacts]
) -> list[str]:
    """What the spec names and the cluster lacks. It may come later, so it is no problem, but it may be a typo."""
    notes = _unmatched_entries(context, rollout)
    for number, wave in enumerate(spec.waves, 1):
        if nodes and not any(wave.selects(one.labels) for one in nodes.values()):
            notes.append(
                f"the selector of wave {number} matches none of its nodes, so a change would wait there"
            )
    return notes
