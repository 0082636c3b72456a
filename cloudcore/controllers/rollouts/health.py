"""Judges a node that has been given a revision, and chooses which of its pods to replace. No I/O."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from cloudcore.controllers.rollouts.pods import Pod
from cloudcore.controllers.rollouts.spec import title_of_object
from cloudcore.controllers.rollouts.state import NodeRecord, Step
from cloudcore.ha.messages import RevisionReport
from proto.items import Key

# How long after an object is on disk its mounted files have it. Without edgecore's help, that takes until the
# kubelet's next sync of the pod, which by default comes every 60 to 90 s.
_REFRESH_SECONDS = 5
_KUBELET_SYNC_SECONDS = 95
_SUCCESSOR_SECONDS = 15  # for a replacement to be bound to the same node, unless it is a DaemonSet's
_UID_CHARS = 8  # tell the pods of one node apart, and keep the stored state small


class Change(NamedTuple):
    """What a revision means for one node."""

    keys: Set[Key]  # the objects that differ from what its pods may have
    daemon_sets: Set[str]  # those among them, by name
    pod_hashes: Mapping[str, str]  # of the revision's DaemonSets
    staged_daemon_sets: Set[str]  # with those that the revision lacks
    other_templates: Set[str]  # the DaemonSets that would now make a pod from another template
    unknown_templates: Set[str]  # those whose template is in no revision, so that pod would be withheld
    immutable: Set[Key]  # a kubelet reads these once
    data_keys: Mapping[Key, Set[str]]  # of those of `keys` that the revision has, and ""
    restarts_pods: bool


class Verdict(NamedTuple):
    cause: str = ""  # why the node is not healthy
    is_final: bool = False  # waiting will not help
    replace: Sequence[Pod] = ()
    allowance_seconds: float = 0  # added to the timeout


def short_uid(pod: Pod) -> str:
    return pod.uid[:_UID_CHARS]


def judge_disk(revision: int, report: RevisionReport | None) -> Verdict:
    if report and report.revision == revision and report.refusal:
        return Verdict(report.refusal, is_final=True)
    is_there = report and report.revision == revision and report.on_disk
    return Verdict("" if is_there else f"revision {revision} is not on its disk yet")


def judge_pods(
    record: NodeRecord,
    change: Change,
    pods: Sequence[Pod],
    report: RevisionReport,
    *,
    on_disk_seconds: float,
    quiet_seconds: float,
) -> Verdict:
    """`quiet_seconds` is the time since one of the node's pods was last seen terminating."""
    # A DaemonSet that the revision lacks has a pod on the node all the same, which is withheld.
    pods = [pod for pod in pods if pod.has_started or not _is_unwanted(pod, change)]
    old = [pod for pod in pods if short_uid(pod) in (record.old_pods or ())]
    due = [pod for pod in pods if _is_due(pod, change, record.step, is_old=pod in old)]
    missing = [
        name
        for name in sorted(record.awaited - {pod.controller for pod in pods})
        if name.removeprefix("DaemonSet/") in change.pod_hashes or quiet_seconds < _SUCCESSOR_SECONDS
    ]
    if (pods or missing) and not report.has_kubelet:
        return Verdict("its kubelet is not running")
    # A running pod keeps its old files, and so would look healthy until its next start.
    leaving = [pod for pod in due if pod.daemon_set in change.daemon_sets]
    lacks = [_why_unstartable(pod, change) for pod in pods if not pod.is_terminating and pod not in leaving]
    if any(lacks) and record.step is not Step.REVERTING:
        return Verdict(max(lacks))
    if due:
        return Verdict(
            f"pod {due[0].key.name} is being replaced", replace=_next_to_replace(due, pods, change)
        )
    if terminating := [pod for pod in pods if pod.is_terminating]:
        return Verdict(f"pod {terminating[0].key.name} is terminating")
    if record.step is Step.REVERTING:
        return Verdict()
    if missing:
        return Verdict(f"the {missing[0].replace('/', ' ')} has no new pod there yet")
    refresh_seconds = _REFRESH_SECONDS if report.refreshes_volumes else _KUBELET_SYNC_SECONDS
    mounting = [pod for pod in old if pod.mounts & change.keys]
    causes = [f"pod {pod.key.name} is not Ready: {pod.trouble}" for pod in pods if pod.trouble]
    causes += filter(None, (_why_unseen(pod, change, record) for pod in old))
    if mounting and on_disk_seconds < refresh_seconds:
        causes.append(f"the files of pod {mounting[0].key.name} may not be updated yet")
    return Verdict(causes[0] if causes else "", allowance_seconds=refresh_seconds if mounting else 0)


def _is_unwanted(pod: Pod, change: Change) -> bool:
    return pod.daemon_set in change.staged_daemon_sets and pod.daemon_set not in change.pod_hashes


def _is_due(pod: Pod, change: Change, step: Step, *, is_old: bool) -> bool:
    if pod.is_terminating or not pod.controller:
        return False
    if pod.daemon_set in change.daemon_sets:
        if pod.pod_hash == change.pod_hashes.get(pod.daemon_set):
            # An old one was made early, and has been running the node's earlier template.
            if is_old and pod.has_started and step is not Step.REVERTING:
                return True
        elif is_old or pod.daemon_set not in change.other_templates or _is_unwanted(pod, change):
            return True
        # Any other pod was sent with the node's template, whatever its hash.
    return is_old and change.restarts_pods and bool((pod.mounts | pod.reads_at_start) & change.keys)


def _next_to_replace(due: Sequence[Pod], pods: Sequence[Pod], change: Change) -> list[Pod]:
    """One pod of a controller at a time, so that its others keep serving. Those that are not Ready go first."""
    busy = {pod.controller for pod in pods if pod.is_terminating or (pod.trouble and pod not in due)}
    chosen: dict[str, Pod] = {}
    for pod in sorted(due, key=lambda pod: not pod.trouble):
        is_blocked = pod.daemon_set in change.unknown_templates and not _is_unwanted(pod, change)
        if pod.controller not in busy and not is_blocked:
            chosen.setdefault(pod.controller, pod)
    return list(chosen.values())


def _why_unstartable(pod: Pod, change: Change) -> str:
    for key, name in sorted(pod.requires):
        if key in change.keys and name not in change.data_keys.get(key, ()):
            part = f"the key {name} of " if key in change.data_keys else ""
            return f"pod {pod.key.name} needs {part}{title_of_object(key)}, which the revision lacks"
    return ""


def _why_unseen(pod: Pod, change: Change, record: NodeRecord) -> str:
    unseen = (pod.reads_at_start | pod.mounts) & change.immutable
    if short_uid(pod) not in record.restarted_pods:
        unseen |= pod.reads_at_start & change.keys
    if (key := min(unseen, default=None)) is None:
        return ""
    remedy = "set restartPods, or delete the pod" if pod.controller else "create the pod again"
    return f"pod {pod.key.name} reads {title_of_object(key)} only when it starts: {remedy}"
