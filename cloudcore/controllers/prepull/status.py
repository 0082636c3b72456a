"""An ImagePrePullJob's status, with the fields of both v1alpha1 and v1alpha2, truncated to fit in 1 MiB."""

from datetime import UTC, datetime
from enum import IntEnum
from functools import lru_cache

from cloudcore.controllers.jobs.budget_waits import describe_waits
from cloudcore.controllers.jobs.conditions import tolerance_words
from cloudcore.controllers.jobs.state import JobNode, JobState, NodePhase
from cloudcore.controllers.jobs.status_size import stored_size_bytes
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.prepull.progress import PullProgress, StateHistory, job_history, node_history
from cloudcore.controllers.prepull.spec import PullSpec
from cloudcore.kube.conditions import timestamp
from proto.json_struct import Json
from proto.limits import KIB, MIB
from proto.work.prepull import ImageResult, PullAction, PullEvent, PullState

TRUNCATION_MARK = "within 1 MiB"  # in the last clause of a job's reason, if its status leaves results out

_BUDGET_BYTES = MIB - 16 * KIB  # leaves room for the job's own fields
_SHORT_REASON_LENGTH = 100
_NODE_PHASES = {
    NodePhase.WAITING: "Pending",
    NodePhase.RUNNING: "InProgress",
    NodePhase.SUCCEEDED: "Successful",
    NodePhase.FAILED: "Failure",
}
_NO_BYTES = {"bytesMoved": None, "bytesSaved": None}  # in a merge patch, for a job that starts again
_JOB_PHASES = {PullState.SUCCESSFUL: "Completed", PullState.FAILED: "Failure"}


class _Truncation(IntEnum):
    NOTHING = 0
    DETAIL = 1
    OTHER_NODES = 2
    FAILURE_DETAIL = 3


_TRUNCATION_NOTES = {
    _Truncation.DETAIL: "images and steps are listed only for nodes that failed",
    _Truncation.OTHER_NODES: "only nodes that failed are listed",
    _Truncation.FAILURE_DETAIL: "only {listed} nodes that failed are listed, without their images",
}


def has_ended(status: Json) -> bool:
    return status.get("phase") in _JOB_PHASES.values() or status.get("state") in _JOB_PHASES


def outcome(status: Json) -> bool | None:
    if not has_ended(status):
        return None
    return status.get("phase") != "Failure" and status.get("state") != PullState.FAILED


def invalid_status(cause: str) -> Json:
    head = {
        "state": PullState.FAILED,
        "event": PullEvent.INIT,
        "action": PullAction.FAILURE,
        "time": timestamp(),
    }
    return head | _NO_BYTES | {"phase": "Failure", "reason": cause, "status": None, "nodeStatus": None}


def job_status(job_state: JobState[PullSpec, PullProgress], blocked_by: str) -> Json:
    histories = {name: node_history(node) for name, node in job_state.nodes.items()}
    outcome = job_state.within_tolerance if job_state.ended else None
    state, transitions = job_history(list(histories.values()), job_state.started_at, outcome)
    counts, total = job_state.counts, len(job_state.nodes)
    reasons = [blocked_by] if blocked_by and counts[NodePhase.WAITING] else []
    if waits := {name: node.reason for name, node in job_state.nodes.items() if node.waits_for_budget}:
        reasons.append(describe_waits(waits))
    if not total:
        reasons.append("labelSelector matches no edge node yet")
    if failed := counts[NodePhase.FAILED]:
        name, first = next(
            (name, node) for name, node in job_state.nodes.items() if node.phase is NodePhase.FAILED
        )
        reasons.append(
            f"{failed} of {total} nodes failed, {tolerance_words(job_state)} {job_state.options.tolerance}"
            f" ({name[:253]}: {first.reason})"
        )
    for truncation in _Truncation:
        entries, complete = _entries(job_state, histories, truncation)
        if complete:
            break
    if truncation:
        reasons.append(
            f"to stay {TRUNCATION_MARK}, {_TRUNCATION_NOTES[truncation].format(listed=len(entries))}"
        )
    return {
        "state": state,
        "event": transitions[-1].event,
        "action": transitions[-1].action,
        "time": _time(int(transitions[-1].at)),
        "phase": _JOB_PHASES.get(state, "InProgress"),
        "reason": "; ".join(reasons) or None,
        "done": f"{counts[NodePhase.SUCCEEDED] + failed}/{total}",
        "failed": failed,
        **(LinkBytes.total(job_state.nodes.values()).fields() or _NO_BYTES),
        "status": [v1alpha1 for v1alpha1, _ in entries],
        "nodeStatus": [v1alpha2 for _, v1alpha2 in entries],
    }


def _entries(
    job_state: JobState[PullSpec, PullProgress], histories: dict[str, StateHistory], truncation: _Truncation
) -> tuple[list[tuple[Json, Json]], bool]:
    """The nodes' entries that fit, in both API versions, and whether all of them did."""
    entries: list[tuple[Json, Json]] = []
    size_bytes = 0
    for name, node in job_state.nodes.items():
        failed = node.phase is NodePhase.FAILED
        if not failed and truncation >= _Truncation.OTHER_NODES:
            continue
        reason = (
            node.reason[:_SHORT_REASON_LENGTH] if truncation is _Truncation.FAILURE_DETAIL else node.reason
        )
        entry = _entry(name, node, histories[name], reason)
        if truncation < (_Truncation.FAILURE_DETAIL if failed else _Truncation.DETAIL):
            _add_detail(*entry, job_state.spec.images, node, histories[name])
        size_bytes += stored_size_bytes(entry)
        if size_bytes > _BUDGET_BYTES:
            return entries, False
        entries.append(entry)
    return entries, True


def _entry(name: str, node: JobNode[PullProgress], history: StateHistory, reason: str) -> tuple[Json, Json]:
    v1alpha1: Json = {"nodeName": name, "state": history.state}
    v1alpha2: Json = {"nodeName": name, "phase": _NODE_PHASES[node.phase]}
    if history.transitions:
        last = history.transitions[-1]
        v1alpha1 |= {"event": last.event, "action": last.action, "time": _time(int(last.at))}
    if reason:
        v1alpha1["reason"] = v1alpha2["reason"] = reason
    link_bytes = LinkBytes(node.moved_bytes, node.saved_bytes).fields()
    return {"nodeStatus": v1alpha1 | link_bytes}, v1alpha2 | link_bytes


def _add_detail(
    v1alpha1: Json,
    v1alpha2: Json,
    images: tuple[str, ...],
    node: JobNode[PullProgress],
    history: StateHistory,
) -> None:
    flow, action = [], PullEvent.CHECK
    for transition in history.transitions:
        if (
            transition.event != PullEvent.INIT
        ):  # a time-out is shown as the failure of the action that it interrupted
            step = {
                "action": action,
                "status": str(transition.action == PullAction.SUCCESS),
                "time": _time(int(transition.at)),
            }
            flow.append(step | ({"reason": transition.reason} if transition.reason else {}))
            action = PullEvent.PULL
    results = list(node.progress.images) if node.progress else []
    if node.phase is NodePhase.FAILED:
        results += [ImageResult(False, "no result: see the node's reason")] * (len(images) - len(results))
    if flow:
        v1alpha2["actionFlow"] = flow
    if pairs := list(zip(images, results, strict=False)):
        v1alpha2["imageStatus"] = [
            {"image": image, "status": str(r.pulled), **_image_fields(r)} for image, r in pairs
        ]
        v1alpha1["imageStatus"] = [
            {
                "image": image,
                "state": PullState.SUCCESSFUL if r.pulled else PullState.FAILED,
                **_image_fields(r),
            }
            for image, r in pairs
        ]


def _image_fields(result: ImageResult) -> Json:
    """The reason repeats the bytes, because KubeEdge's CRD prunes their fields."""
    link_bytes = LinkBytes(result.moved_bytes, result.saved_bytes)
    return {"reason": "; ".join(filter(None, [result.reason, link_bytes.words()])), **link_bytes.fields()}


@lru_cache(maxsize=4096)
def _time(seconds: int) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))
