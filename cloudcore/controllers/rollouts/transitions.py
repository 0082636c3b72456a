"""The changes of a rollout's state that concern a whole revision. No I/O."""

from collections.abc import Collection, Iterable, Mapping, Set

from cloudcore.controllers.rollouts.pods import Pod
from cloudcore.controllers.rollouts.snapshots import Snapshot, daemon_sets, differences, digest_of
from cloudcore.controllers.rollouts.state import NodeRecord, Revision, RolloutState, Step
from cloudcore.controllers.rollouts.status import Outcome
from proto.items import split_kind

_MAX_CHANGES_NAMED = 5
_ROUNDS_APART = 1_000_000  # a node counts its own rounds from there, and may still hold an earlier pull


def describe_changes(stable: Snapshot, new: Snapshot) -> tuple[str, ...]:
    changes = [
        f"{split_kind(key.kind)[1]} {key.name} "
        f"{'created' if key not in stable else 'changed' if key in new else 'deleted'}"
        for key in sorted(differences(stable, new))
    ]
    more = len(changes) - _MAX_CHANGES_NAMED
    return (*changes[:_MAX_CHANGES_NAMED], *([f"{more} more"] if more > 0 else ()))


def known_revision(state: RolloutState, live: Snapshot, snapshots: Mapping[int, Snapshot]) -> int | None:
    """The revision that the cluster's objects stand for, or None if they are a new one."""
    rejected = [
        one.number
        for one in state.revisions
        if one.outcome is Outcome.ROLLED_BACK and one.number in snapshots
    ]
    differing = differences(live, snapshots[state.revision])
    if state.revision in rejected:
        if not (differing or differences(live, snapshots[state.stable])):
            return state.stable  # all that it changed has left the rollout
        for key in daemon_sets(differing & live.keys()):
            is_stable = live[key].digest == digest_of(snapshots[state.stable], key)
            if state.restored.get(key.name) == live[key].digest + live[key].authors or (
                is_stable and state.is_restoring
            ):
                differing.remove(key)
    if not differing:
        return state.revision
    return next(
        (
            number
            for number in (state.stable, *reversed(rejected))
            if not differences(live, snapshots[number])
        ),
        None,
    )


def begin(state: RolloutState, revision: Revision) -> None:
    """Starts at the first wave. A node keeps the revision that it has until its wave."""
    if state.in_progress:
        state.current.outcome = Outcome.SUPERSEDED
    if state.find(revision.number) is None:
        state.revisions.append(revision)
    revision.outcome, revision.message = Outcome.PROGRESSING, ""
    for node, record in list(state.nodes.items()):
        if record.goal != state.stable:
            _stop(state, node, record)
    state.revision, state.wave, state.waves, state.failures, state.halted = revision.number, 1, {}, {}, False
    state.pull_round += _ROUNDS_APART
    state.restored, state.is_restoring = {}, False


def retry_failed(state: RolloutState, offline: Set[str]) -> None:
    """A wave with a limit also gives up the nodes that are offline, and takes others if it has none left."""
    state.waves = {node: wave for node, wave in state.waves.items() if node not in offline}
    for node in state.failures:
        if (record := state.nodes.get(node)) and record.step is Step.PULLING:
            record.step, record.pull = Step.WAITING, None
    state.failures, state.halted = {}, False
    state.pull_round += _ROUNDS_APART


def complete(state: RolloutState, members: Iterable[str], *, is_gated: bool) -> None:
    """A node that was offline gets the revision at once, unless it has to wait for a pull or the window first."""
    for node in {*members, *state.nodes}:
        record = state.nodes.setdefault(node, NodeRecord(state.stable))
        if record.step is Step.HEALTHY:
            del state.nodes[node]
        elif record.given != state.revision and not is_gated:
            record.give(state.revision, Step.UPDATING)
        elif record.goal != state.revision:
            record.goal, record.step, record.pull = state.revision, Step.WAITING, None
    state.current.outcome, state.stable = Outcome.COMPLETE, state.revision


def roll_back(state: RolloutState, cause: str) -> None:
    """Takes the revision in progress back."""
    state.current.outcome, state.current.message, state.halted = Outcome.ROLLED_BACK, cause, False
    _revert(state)


def abandon(state: RolloutState, number: int) -> None:
    """The cluster's objects are again those of the stable revision, or of one that was rolled back."""
    if state.in_progress:
        state.current.outcome = Outcome.SUPERSEDED
        _revert(state)
    state.revision, state.wave, state.waves, state.failures, state.halted = number, 0, {}, {}, False
    state.restored, state.is_restoring = {}, False


def undo_to(state: RolloutState, number: int, members: Iterable[str], cause: str) -> None:
    """Makes an earlier complete revision the stable one."""
    for revision in (state.current, state.get(state.stable)):
        if revision.outcome is not Outcome.ROLLED_BACK:
            revision.outcome, revision.message = Outcome.ROLLED_BACK, cause
    for node in {*members, *state.nodes}:
        state.nodes.setdefault(node, NodeRecord(state.stable)).give(number, Step.REVERTING)
    state.stable, state.failures, state.halted = number, {}, False


def prune(state: RolloutState, limit: int, pods: Iterable[Pod]) -> None:
    """Drops the oldest revisions past the limit, those that no node is at first.

    One that a pod was made from is kept, since the pod's node may be running another template in its place.
    """
    if len(state.revisions) <= limit:
        return
    hashes = {(pod.daemon_set, pod.pod_hash) for pod in pods} - state.get(state.stable).pod_hashes.items()
    on_pods = [revision.number for one in hashes if (revision := state.revision_of_pod(*one))]
    fixed, in_use = {state.stable, state.revision, state.revisions[-1].number, *on_pods}, state.in_use()
    spare = sorted(
        (one.number for one in state.revisions if one.number not in fixed), key=lambda n: (n in in_use, n)
    )
    dropped: Collection[int] = spare[: len(state.revisions) - limit]
    state.revisions = [one for one in state.revisions if one.number not in dropped]
    for record in state.nodes.values():
        if record.given in dropped:
            record.give(state.stable, Step.REVERTING)
        record.earlier = record.earlier[-limit:]


def _revert(state: RolloutState) -> None:
    for node, record in list(state.nodes.items()):
        if record.given > state.stable:
            record.give(state.stable, Step.REVERTING)
        elif record.goal != state.stable:
            _stop(state, node, record)


def _stop(state: RolloutState, node: str, record: NodeRecord) -> None:
    """The node's goal is given up. One that is behind the stable revision still has to reach that."""
    if record.given == state.stable and not record.earlier:
        del state.nodes[node]
    elif record.given == state.stable:
        record.give(state.stable, Step.REVERTING)
    else:
        record.goal, record.step, record.pull = (
            state.stable if record.given < state.stable else 0,
            Step.WAITING,
            None,
        )
