"""Decides from the status of a job, machine or app whether `cloudcore wait` is over, and what it prints. No I/O."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from cloudcore.controllers.apps.status import PARTS, PartCondition, stalling_condition
from cloudcore.controllers.jobs.conditions import EDIT_IGNORED, PAST_TOLERANCE, edit_after_end, spec_digest
from cloudcore.controllers.jobs.options import is_continuous
from cloudcore.controllers.machines.machine import MachinePhase
from cloudcore.controllers.prepull.link_bytes import LinkBytes
from cloudcore.controllers.prepull.status import TRUNCATION_MARK
from cloudcore.kube.conditions import find_condition, read_readiness
from cloudcore.kube.resources import EDGE_APPS, EDGE_MACHINES, PRE_PULL_JOBS, Resource
from cloudcore.kube.watch_namespaces import NOT_WATCHED
from cloudcore.summaries.job_status import JOB_READERS, JobStatus, NodeFailure, read_job_status, task_error
from proto.json_struct import Json

_APP_FAULTS = ("NotOwned", "ProgressDeadlineExceeded", "PullFailed", "WriteFailed", "FailedCreate")


class WaitState(StrEnum):
    WAITING = "waiting"
    DONE = "done"
    FAILED = "failed"
    TIMED_OUT = "timedOut"
    DELETED = "deleted"


class WaitStatus(NamedTuple):
    """`-o json` prints all but the two texts, which are for people."""

    state: WaitState
    message: str
    done: int = 0
    total: int = 0
    unit: str = ""
    failures: tuple[NodeFailure, ...] = ()
    counts_text: str = ""  # `done` and `total` in words
    message_text: str | None = None  # if set, it is printed in place of `message`
    link_bytes: LinkBytes = LinkBytes()

    def as_json(self) -> Json:
        return {
            "state": self.state,
            "message": self.message,
            "done": self.done,
            "total": self.total,
            "unit": self.unit,
            "failures": [failure._asdict() for failure in self.failures],
            **self.link_bytes.fields(),
        }

    def as_text(self) -> str:
        message = self.message if self.message_text is None else self.message_text
        return "; ".join(filter(None, [self.counts_text, message, self.link_bytes.words()]))


NOT_OBSERVED = WaitStatus(WaitState.WAITING, "cloudcore has not reported on the latest change yet")


def current_status(obj: Json) -> Json:
    """Empty if the status is about an earlier generation. KubeEdge's CRD has no observedGeneration."""
    status: Json = obj.get("status") or {}
    generation = obj["metadata"]["generation"]
    return status if status.get("observedGeneration", generation) == generation else {}


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _job(job: JobStatus) -> WaitStatus:
    state = {True: WaitState.DONE, False: WaitState.FAILED, None: WaitState.WAITING}[job.succeeded]
    message = job.reason or (f"{job.phase}, stage {job.stage}" if job.stage else job.phase)
    progress = WaitStatus(
        state, message, job.finished_nodes, job.total_nodes, "nodes", job.failures, link_bytes=job.link_bytes
    )
    if not job.total_nodes:
        return progress
    if job.succeeded is None:
        counts = f"{job.finished_nodes} of {plural(job.total_nodes, 'node')} finished"
        return progress._replace(counts_text=counts)
    reason = job.reason
    if job.failures and "failureTolerate" in reason:  # it repeats the counts and the first failure
        last_clause = reason.rpartition("; ")[2]
        reason = last_clause if TRUNCATION_MARK in last_clause else ""
    return progress._replace(counts_text=_final_counts(job), message_text=reason)


def _final_counts(job: JobStatus) -> str:
    text = f"{plural(job.finished_nodes - job.failed_nodes, 'node')} succeeded"
    if job.failed_nodes:
        text += f", {job.failed_nodes} failed"
    if unfinished := job.total_nodes - job.finished_nodes:
        text += f", {unfinished} not finished"
    if job.failed_nodes and job.succeeded:
        text += " (within failureTolerate)"
    elif job.failed_nodes and PAST_TOLERANCE in job.reason:
        text += " (more than failureTolerate allows)"
    return text


def _machine(status: Json) -> WaitStatus:
    ends = {
        MachinePhase.READY: WaitState.DONE,
        MachinePhase.FAILED: WaitState.FAILED,
        MachinePhase.ROLLED_BACK: WaitState.FAILED,
    }
    phase = status.get("phase", "")
    state = ends.get(phase, WaitState.WAITING)
    failures = tuple(
        NodeFailure(status[field].get("task") or field, task_error(status[field]))
        for field in ("failure", "rollbackFailure")
        if field in status and state is WaitState.FAILED
    )
    message = ": ".join(filter(None, [phase, find_condition(status, "Ready").get("message")]))
    return WaitStatus(state, message, int(state is WaitState.DONE), 1, "machines", failures)


def _app(status: Json) -> WaitStatus:
    if status.get("reason") == NOT_WATCHED:
        return WaitStatus(WaitState.FAILED, status.get("message", ""))
    parts = [one for one in status.get("conditions") or () if one["type"] in PARTS]
    unmet = [part for part in parts if part["status"] != "True"]
    failures = tuple(
        NodeFailure(p["type"], p.get("message", "")) for p in unmet if p["reason"] in _APP_FAULTS
    )
    state = WaitState.DONE if find_condition(status, "Ready").get("status") == "True" else WaitState.WAITING
    if stalling_condition({part["type"]: PartCondition(False, part["reason"]) for part in unmet}):
        state = WaitState.FAILED
    message = status.get("message") or status.get("phase", "")
    counts = [f"{part['type']} ready" for part in parts if part not in unmet]
    counts += [f"{part['type']} not ready" for part in unmet]
    progress = WaitStatus(state, message, len(parts) - len(unmet), len(parts), "parts", failures)
    return progress._replace(
        counts_text=", ".join(counts), message_text=status.get("message", "") if parts else None
    )


_READERS: dict[Resource, Callable[[Json], WaitStatus]] = {EDGE_MACHINES: _machine, EDGE_APPS: _app}

STATUS_KINDS = (*JOB_READERS, *_READERS)  # the kinds that `wait_status_of` reads


def wait_status_of(resource: Resource, obj: Json) -> WaitStatus:
    if resource in JOB_READERS:
        job = read_job_status(resource, obj)
        return spec_mismatch(resource, obj, job) or _job(job)
    status = current_status(obj)
    return _READERS[resource](status) if status else NOT_OBSERVED


def spec_mismatch(resource: Resource, obj: Json, job: JobStatus) -> WaitStatus | None:
    """A job's phase is about the spec that it started with. Returns None if that is its present spec."""
    metadata, current = obj["metadata"], current_status(obj)
    readiness = read_readiness(current)
    edit = readiness if readiness and readiness.reason == EDIT_IGNORED else None
    if resource == PRE_PULL_JOBS and is_continuous(metadata.get("annotations") or {}):
        return None if current and not edit else NOT_OBSERVED  # a continuous job is about to restart
    if readiness is None and job.succeeded is not None:
        # An ended job's status has the digest of the spec that ran, so cloudcore need not have seen the edit.
        digest = spec_digest(obj.get("spec") or {})
        edit = edit_after_end(resource.kind, obj["status"], digest, metadata["generation"])
    elif not current:
        return NOT_OBSERVED
    return WaitStatus(WaitState.FAILED, edit.message) if edit else None
