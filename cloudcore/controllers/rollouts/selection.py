"""Which of the cluster's objects belong in a rollout's revisions. No I/O."""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from cloudcore.controllers.rollouts.snapshots import DAEMON_SET, Snapshot, updates_on_delete
from cloudcore.controllers.rollouts.staging import Rules, matches
from proto.items import Key


class Selection(NamedTuple):
    live: Snapshot  # the objects that it stages, as the cluster has them
    adopted: Snapshot  # those that were there before it selected them, and so are no change
    released: Set[Key]  # those that it no longer stages


def select(
    found: Snapshot,
    rules: Rules,
    *,
    former_rules: Rules,
    recent: Sequence[Snapshot],
    kept: Iterable[Snapshot],
    taken: Set[Key],
    outside: Set[Key],
) -> Selection:
    """`recent` are the snapshots in use, and `kept` all. `taken` belong to other rollouts.

    An object stays while a revision in use matches, so an edit that also drops its label is staged too.
    """

    def is_selected(key: Key, snapshots: Iterable[Snapshot]) -> bool:
        return key not in taken and any(
            key in one and matches(rules, key, one[key].labels) for one in snapshots
        )

    live = {key: version for key, version in found.items() if is_selected(key, (found, *recent))}
    adopted = {
        key: version
        for key, version in live.items()
        if (key.kind == DAEMON_SET and not updates_on_delete(version.item.body))  # its pods are not staged
        or (
            not any(key in snapshot for snapshot in recent)
            and (key in outside or not matches(former_rules, key, version.labels))
        )
    }
    # Kubernetes deletes the pods of a deleted DaemonSet at once, so that deletion cannot be staged.
    released = {
        key
        for snapshot in kept
        for key in snapshot.keys() - live.keys()
        if key in found or key.kind == DAEMON_SET or not is_selected(key, (snapshot, *recent))
    }
    return Selection(live, adopted, released)
